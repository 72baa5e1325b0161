// The sandboxes and their logs.

import assert from 'node:assert/strict'
import fs from 'node:fs'
import { after, test } from 'node:test'
import { World, agree, eventually, launchBrowser, lists, press, shows, subjects } from './world.js'

const browser = await launchBrowser()
after(() => browser.close())

test('sandboxes come and go, show their usage, and can be paused, stopped and started', async (t) => {
  const world = await World.start(t)
  await world.gabion('run', '-q', '--name', 'brief', '--', 'true')
  await world.create('dev', '--memory', '512m')
  await world.gabion('exec', '--detach', 'dev', '--', 'python3', '-c', 'import time; held = b"x" * (100 << 20); time.sleep(600)')
  const page = await world.open(browser)
  await shows(page.locator('#usage'), /Memory1\d\d MiB of 512 MiB/)
  for (const [action, state] of [['Pause', 'paused'], ['Resume', 'running'], ['Stop', 'stopped'], ['Start', 'running']]) {
    await page.getByRole('button', { name: action, exact: true }).click()
    if (action === 'Stop') await agree(page, /Stop dev\?/)
    await shows(page.locator('#identity .state'), new RegExp(state))
    assert.equal((await world.json('inspect', 'dev')).state, state)
  }
  await press(page, ']')
  await shows(page.locator('#identity'), /brief.*only its log is left/)
  await shows(page.locator('#events'), /exectrue/)
})

test('a child is listed under its parent, and cannot be applied', async (t) => {
  const world = await World.start(t)
  for (const name of ['helper', 'lead', 'other']) await world.create(name)
  await world.inside('helper', 'touch made')
  const page = await world.open(browser)
  await page.route('**/api/sandboxes', async (route) => {
    const listed = JSON.parse((await world.request('/api/sandboxes')).text)
    await route.fulfill({ json: listed.map((one) => (one.name === 'helper' ? { ...one, parent: 'other' } : one)) })
  })
  await eventually(async () => assert.deepEqual(await page.locator('.sandbox .name').allTextContents(), ['other', 'helper', 'lead']))
  await page.locator('.sandbox.child').click()
  await press(page, '3')
  await shows(page.locator('#overview'), /1 change · only other can take/)
  assert.ok(await page.locator('#apply').isDisabled())
  await page.unrouteAll({ behavior: 'wait' })
})

test('the timeline is live, and its search and tree work by keyboard', async (t) => {
  const world = await World.start(t)
  const id = await world.create('dev')
  const page = await world.open(browser)
  world.write({ 'job.sh': 'sh fetch.sh; touch made.txt', 'fetch.sh': 'curl -s paste.test; sleep 0' })
  await world.gabion('exec', '-q', 'dev', '--', 'sh', 'job.sh')
  for (const row of [/execcurl -s paste.test/, /connectblockedpaste.test:80/, /filemade.txtadded/]) await shows(page.locator('#events'), row)

  await press(page, '/')
  await page.keyboard.type('PASTE.test:80')
  await lists(page, ['paste.test:80'])
  await press(page, 'Enter', 'ArrowUp')
  await shows(page.locator('#detail'), /reasonno rule allows it/)
  await press(page, 't')
  await lists(page, ['sh job.sh', 'sh fetch.sh', 'curl -s paste.test'])
  await press(page, '/', 'Escape', 'Escape')
  await lists(page, ['sh job.sh', 'sh fetch.sh', 'curl -s paste.test', 'sleep 0', 'touch made.txt'])
  await press(page, 'j', 'j', 'ArrowLeft')
  await lists(page, ['sh job.sh', 'sh fetch.sh', 'touch made.txt'])
  await press(page, 'Enter')
  await eventually(async () => assert.deepEqual([...new Set(await subjects(page))], ['sh fetch.sh', 'curl -s paste.test', 'paste.test:80', 'sleep 0']))
  await press(page, 'Escape')
  await shows(page.locator('#events'), /touch made.txt/)

  const records = [
    { type: 'mcp', server: 'tracker', tool: 'close_issue', allowed: false, arguments: { id: 7 }, reason: 'not listed' },
    { type: 'child', name: 'helper', id: '1' },
    { type: 'constructor', colour: ['red'] },
    { type: 'exec' },
  ]
  fs.appendFileSync(world.logPath(id, 'dev'), `${records.map((record) => JSON.stringify(record)).join('\n')}\ncut sho\n`)
  await shows(page.locator('#events'), /mcpblockedtracker close_issuenot listed · \{"id":7\}childhelper.*constructorcolour=\["red"\]exec$/)
  await shows(page.locator('#tally'), /1 damaged line/)
  await press(page, '?')
  await shows(page.locator('#help[open]'), /Process tree/)
})
