// `gabion workstation`, and Playwright on the addresses that it prints.

import assert from 'node:assert/strict'
import fs from 'node:fs'
import { before, test } from 'node:test'

import { chromium } from 'playwright-core'

import {
  browse,
  eventually,
  fails,
  gabion,
  inside,
  nameFor,
  project,
  records,
  serveProject,
  succeeds,
  withPage,
  workstation,
} from './harness.mjs'

const name = nameFor('desk')
const flags = ['--deny', 'denied.test']
const tokenOf = (address) => new URL(address).pathname.split('/')[1]
/** As the workstation's own Chromium reaches it. */
const fromInside = (address) => address.replace(/:\d+/, ':7421')
let station

before(async () => {
  fs.writeFileSync(
    `${project}/index.html`,
    '<title>Shop</title><button onclick="this.textContent = 6 * 7">Count</button>',
  )
  const source = "open('shared.txt', 'w').write(f'the notebook wrote {6 * 7}'); print('cell', 'ran')"
  const cell = { id: 'one', cell_type: 'code', source, metadata: {}, outputs: [], execution_count: null }
  const metadata = { kernelspec: { name: 'python3', display_name: 'Python 3' } }
  fs.writeFileSync(
    `${project}/notes.ipynb`,
    JSON.stringify({ nbformat: 4, nbformat_minor: 5, metadata, cells: [cell] }),
  )
  station = await workstation(name, ...flags)
  await serveProject(name)
})

test('Playwright drives Chromium to a page served inside, in the tab that gabion-browser sees', async () => {
  for (const address of [station.devtools, station.devtools.replace('ws:', 'http:')]) {
    await withPage(address, async (page) => {
      await page.goto('http://localhost:8000/')
      await page.click('button')
      assert.equal(await page.textContent('button'), '42')
      assert.match(await succeeds(browse(name, { action: 'read' })), /^Title: Shop\n.*\n\n42\n/)
      await succeeds(browse(name, { action: 'open', url: 'http://localhost:8000/?again' }))
      await page.waitForURL('http://localhost:8000/?again')
    })
  }
})

test('the notebook, the editor, its terminal and the shell share their files', async () => {
  await withPage(station.devtools, async (page) => {
    await page.goto(`${fromInside(station.jupyter)}/tree/notes.ipynb`)
    await page.getByText(/\| Idle/).waitFor()
    await page.locator('.jp-Notebook .cm-content').first().click()
    await page.keyboard.press('Shift+Enter')
    await page.locator('.jp-OutputArea-output', { hasText: 'cell ran' }).waitFor()
  })
  await withPage(station.devtools, async (page) => {
    await page.goto(fromInside(station.editor))
    await page.getByRole('treeitem', { name: 'shared.txt' }).click()
    await page.locator('.view-line', { hasText: /the\snotebook\swrote\s42/ }).click()
    await page.keyboard.press('End')
    await page.keyboard.type(', and the editor this.')
    await page.keyboard.press('Control+S')
    await eventually(async () =>
      assert.equal(await inside(name, 'cat shared.txt'), 'the notebook wrote 42, and the editor this.'),
    )
    await page.keyboard.press('Control+`')
    await page.locator('.xterm-rows', { hasText: '/workspace' }).waitFor()
    await page.locator('.terminal .xterm-helper-textarea').focus()
    await page.keyboard.type('cp shared.txt copy.txt\n')
    await eventually(() => inside(name, 'cmp shared.txt copy.txt'))
    await page.getByRole('treeitem', { name: 'copy.txt' }).waitFor()
  })
  // Jupyter gives files only to its own pages.
  const file = await fetch(new URL('files/copy.txt', station.jupyter), { headers: { referer: station.jupyter } })
  assert.equal(await file.text(), 'the notebook wrote 42, and the editor this.')
  assert.ok(!fs.existsSync(`${project}/shared.txt`), 'changes are held for review')
})

test('none of that asked for a name, or tried to connect out', async () => {
  const outward = (await records(name, '--type', 'dns,connect')).filter((record) => !record.inbound)
  assert.deepEqual(outward, [])
})

test('each service needs the token, which is not in the log', async () => {
  const token = tokenOf(station.editor)
  const wrong = (token[0] === '0' ? '1' : '0') + token.slice(1)
  for (const address of [station.jupyter, station.editor, `${station.devtools.replace('ws:', 'http:')}/json/list`]) {
    assert.equal((await fetch(address)).status, 200)
    for (const other of [`/${wrong}`, `/${token.slice(1)}`, '/', '']) {
      assert.equal((await fetch(address.replace(`/${token}`, other))).status, 403)
    }
  }
  assert.ok((await fetch(station.editor.slice(0, -1))).url.startsWith(station.editor))
  await assert.rejects(chromium.connectOverCDP(station.devtools.replace(token, wrong)), /403/)
  assert.equal((await fetch(new URL('/json/version', station.editor))).status, 403)
  assert.ok(!JSON.stringify(await records(name)).includes(token))
})

test('the same command prints the same addresses, and brings back what has ended', async () => {
  const services = 'pgrep -f "[j]upyter-lab|[d]oor.mjs|[/]opt/code-server|[/]usr/lib/chromium"'
  // A child may have gone with its parent before its own turn.
  await inside(name, `ids=$(${services}) && for id in $ids; do kill -KILL $id || test ! -e /proc/$id || exit; done`)
  assert.deepEqual(await workstation(name, ...flags), station)
  for (const address of [station.jupyter, station.editor]) assert.equal((await fetch(address)).status, 200)
  await succeeds(gabion('pause', name))
  const lines = (await succeeds(gabion('workstation', '--name', name))).trim().split('\n')
  const printed = lines.map((line) => line.split(/ {2,}/)[1])
  assert.deepEqual(printed, [station.devtools, station.jupyter, station.editor, `gabion shell ${name}`])
})

test('a client that closes Chromium can connect again', async () => {
  const browser = await chromium.connectOverCDP(station.devtools)
  const gone = new Promise((resolve) => browser.on('disconnected', resolve))
  void (await browser.newBrowserCDPSession()).send('Browser.close').catch(() => {})
  await gone
  await withPage(station.devtools, async (page) =>
    assert.equal((await page.goto('http://localhost:8000/')).status(), 200),
  )
})

test('after a stop it has its files and its port, and a new token', async () => {
  await inside(name, 'echo kept > ~/note')
  await succeeds(gabion('stop', name))
  const again = await workstation(name)
  assert.equal(new URL(again.editor).port, new URL(station.editor).port)
  assert.deepEqual([(await fetch(station.editor)).status, (await fetch(again.editor)).status], [403, 200])
  assert.equal(await inside(name, 'cat ~/note'), 'kept\n')
  station = again
})

test('a copy from a snapshot has the port that was asked for, and a token of its own', async (context) => {
  await succeeds(gabion('snapshot', name, name))
  context.after(() => gabion('snapshots', 'rm', name))
  const copy = await workstation(nameFor('copy'), '--snapshot', name, '-p', '9000:7421')
  assert.equal(new URL(copy.editor).port, '9000')
  assert.notEqual(tokenOf(copy.editor), tokenOf(station.editor))
  await withPage(copy.devtools, async (page) => assert.equal((await page.goto(fromInside(copy.jupyter))).status(), 200))
})

test('what cannot be a workstation is refused, with the way forward', async () => {
  await fails(
    gabion('workstation', '--name', name, '--deny', 'other.test'),
    125,
    /exists already, and was made without --deny other.test/,
  )
  await fails(gabion('workstation', '--name', name, '--snapshot', 'other'), 125, /made without --snapshot other/)
  await fails(gabion('workstation', '--name', name, '-w', '/tmp'), 125, /made without --workdir \/tmp/)
  await fails(
    gabion('workstation', '--name', nameFor('bare'), '--image', 'debian'),
    125,
    /did not start[^]*gabion prepare workstation/,
  )
  const plain = nameFor('plain')
  await succeeds(gabion('create', '--name', plain, '--image', 'workstation'))
  await fails(gabion('workstation', '--name', plain), 125, /does not publish[^]*--snapshot/)
})
