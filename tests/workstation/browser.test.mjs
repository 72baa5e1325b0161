// `gabion-browser`, in a plain sandbox of the image.

import assert from 'node:assert/strict'
import fs from 'node:fs'
import { before, test } from 'node:test'

import { browse, eventually, fails, gabion, inside, nameFor, project, serveProject, succeeds } from './harness.mjs'

const name = nameFor('browser')
const PAGES = {
  'index.html': `<meta charset="utf-8"><title>Shop</title><h1>Welcome</h1><p hidden>Unseen</p><p id="said"></p>
    <form action="next.html"><label>Query <input name="q" value="old"></label><input type="password" value="hush">
    <select name="size"><option>Small<option>Large</select><input type="date" name="day"></form>
    <button onclick="said.textContent = 'first ' + event.isTrusted">Add</button>
    <button onclick="said.textContent = 'second'">Add</button>
    <button onclick="said.textContent = confirm('Sure?')">Ask</button><button disabled>Off</button>
    <button onclick="setTimeout(() => { for (;;); }, 1500)">Hang</button>
    <div id="host"></div><script>host.attachShadow({ mode: 'open' }).innerHTML = '<a href="next.html?shadow">Within</a>'</script>
    <a href="next.html?tab" target="_blank">Beside</a><a href="next.html" download="saved.html">Save</a>
    <p style="position: relative"><button>Under</button><span id="veil" style="position: absolute; inset: 0"></span>
    <p style="margin-top: 3000px"><a href="next.html">Far <b>below</b></a>`,
  'next.html': '<title>Next</title><button onclick="window.close()">Close</button>',
  'search.html': '<title>Search</title><form action="next.html"><input name="q" placeholder="Find"></form>',
  'long.html': `<meta charset="utf-8"><p>\x1b[2J\u202e${'word '.repeat(5000)}${'<button>x</button>'.repeat(250)}`,
}
const act = (action, fields) => succeeds(browse(name, { action, ...fields }))
const refused = (action, fields, message) => fails(browse(name, { action, ...fields }), 1, message)
const open = (page = '') => act('open', { url: `http://localhost:8000/${page}` })
const said = async () => (await act('read', { selector: '#said' })).trim().split('\n').at(-1)

before(async () => {
  for (const [file, content] of Object.entries(PAGES)) fs.writeFileSync(`${project}/${file}`, content)
  await succeeds(gabion('create', '--name', name, '--image', 'workstation'))
  await serveProject(name)
})

test('calls at the same time start one Chromium', async () => {
  for (const text of await Promise.all([act('read'), act('read'), act('read')]))
    assert.match(text, /Address: about:blank/)
})

test('open gives the title, the address and a bad status', async () => {
  assert.equal(await open(), 'Title: Shop\nAddress: http://localhost:8000/\n')
  assert.match(await act('open', { url: 'localhost:8000/missing' }), /Status: 404/)
  assert.match(await act('open', { url: '/workspace/next.html' }), /Title: Next/)
  await refused('open', { url: 'localhost:8001' }, /nothing listens at localhost:8001/)
  await refused('open', { url: 'no such' }, /is not an address/)
})

test('read gives what is visible, with selectors that click takes', async () => {
  await open()
  const text = await act('read')
  assert.match(text, /Welcome/)
  assert.doesNotMatch(text, /Unseen|hush/)
  assert.match(text, /^- text field "Query" has "old": input\[name="q"\]$/m)
  const [first, second] = [...text.matchAll(/^- button "Add": (.*)$/gm)].map((match) => match[1])
  await act('click', { selector: second })
  assert.equal(await said(), 'second')
  await act('click', { selector: first })
  assert.equal(await said(), 'first true')
  assert.match(await act('click', { selector: /^- link "Within".*: (.*)$/m.exec(text)[1] }), /next.html\?shadow/)
})

test('read has limits, and escapes what would steer a terminal', async () => {
  await open('long.html')
  const text = await act('read')
  assert.ok(text.includes('\\u{1b}[2J\\u{202e}word'))
  assert.match(text, /\[\d+ more characters[^]*\[50 more of them/)
})

test('click scrolls, follows links and tabs, and answers dialogs', async () => {
  await open()
  assert.match(await act('click', { selector: 'text=ask' }), /Accepted a dialog \(confirm\): Sure\?/)
  assert.equal(await said(), 'true')
  assert.match(await act('click', { selector: 'text=Beside' }), /Title: Next\n.*\?tab\nAnother tab/)
  assert.match(await act('click', { selector: 'text=Close' }), /Title: Shop/)
  assert.match(await act('click', { selector: 'text=Far below' }), /Title: Next/)
})

test('a download lands in the home directory', async () => {
  await open()
  assert.match(await act('click', { selector: 'text=Save' }), /Downloading saved.html to ~\/Downloads/)
  await eventually(async () => assert.equal(await inside(name, 'cat ~/Downloads/saved.html'), PAGES['next.html']), 10)
})

test('type replaces, chooses and submits', async () => {
  await open()
  await act('type', { selector: 'text=Query', text: 'né "w"' })
  await act('type', { selector: 'select', text: 'Large' })
  await act('type', { selector: '[name=day]', text: '2030-01-02' })
  await act('type', { selector: '[type=password]', text: '' })
  assert.match(
    await act('read', { selector: 'form' }),
    /has "né \\"w\\""[^]*password field "":[^]*is "Large"[^]*has "2030-01-02"/,
  )
  await open('search.html')
  assert.match(
    await act('type', { selector: 'text=Find', text: 'a b', submit: true }),
    /Title: Next\n.*next.html\?q=a\+b\n/,
  )
})

test('screenshot prints only a PNG of the window', async () => {
  await open()
  const text = await act('screenshot')
  const picture = Buffer.from(text, 'base64')
  assert.equal(picture.toString('base64'), text)
  assert.deepEqual([picture.toString('latin1', 1, 4), picture.readUInt32BE(16)], ['PNG', 1280])
})

test('a failure exits 1 and says what to do', async () => {
  await open()
  await refused('click', { selector: 'text=Unseen' }, /nothing visible matches/)
  await refused('click', { selector: 'a[' }, /is not a selector/)
  await refused('click', { selector: 'text=Off' }, /is disabled/)
  await refused('click', { selector: 'text=Under' }, /covered by #veil/)
  await refused('type', { selector: 'h1', text: 'x' }, /is not a field/)
  await refused('type', { selector: 'select', text: 'Huge' }, /has no option "Huge".*"Small", "Large"/)
  await refused('type', { selector: 'input' }, /type needs "text" as a string/)
  await refused('toString', {}, /one of open, click, type, read, screenshot/)
  await fails(gabion('exec', '-q', name, '--', 'gabion-browser', '{'), 1, /one JSON object/)
})

test('open replaces a tab that hangs', async () => {
  await open()
  await act('click', { selector: 'text=Hang' })
  await new Promise((resolve) => setTimeout(resolve, 2000))
  assert.match(await open('next.html'), /Title: Next/)
})

test('it works after a restart, as root, and in a run of its own', async () => {
  const request = JSON.stringify({ action: 'open', url: '/workspace/next.html' })
  await succeeds(gabion('stop', '--timeout', '0', name))
  await succeeds(gabion('start', name))
  assert.match(await act('open', { url: '/workspace/next.html' }), /Title: Next/)
  assert.match(
    await succeeds(gabion('exec', '-u', 'root', name, '--', 'gabion-browser', '{"action":"read"}')),
    /Title: Next/,
  )
  assert.match(
    await succeeds(gabion('run', '--rm', '-u', 'root', '--image', 'workstation', '--', 'gabion-browser', request)),
    /Title: Next/,
  )
})
