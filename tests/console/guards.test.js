// Who is refused, and what becomes of a sandbox's text.

import assert from 'node:assert/strict'
import { once } from 'node:events'
import net from 'node:net'
import { after, test } from 'node:test'
import { World, agree, eventually, launchBrowser, press, shows } from './world.js'

const browser = await launchBrowser()
after(() => browser.close())

test('a request needs the token, the host and the origin', async (t) => {
  const world = await World.start(t)
  const { port, host, hostname } = world.url
  const body = { sandbox: await world.create('dev') }
  for (const [status, headers] of [
    [401, { authorization: null }],
    [401, { authorization: 'Bearer ' }],
    [401, { authorization: `Bearer ${world.token.slice(0, -1)}` }],
    [401, { authorization: null, cookie: `token=${world.token}` }],
    [403, { host: `127.0.0.1:${port}`, origin: null }],
    [403, { host: `rebound.test:${port}`, origin: `http://rebound.test:${port}` }],
    [403, { host: `${hostname}.rebound.test:${port}`, origin: null }],
    [403, { origin: `http://${hostname}:3000` }],
    [403, { origin: `https://${host}` }],
    [403, { origin: 'null' }],
    [403, { origin: null, 'sec-fetch-site': 'same-site' }],
  ]) {
    const reply = await world.request('/api/pause', { body, headers })
    assert.equal(reply.status, status, JSON.stringify(headers))
    assert.ok(!reply.text.includes(hostname) && !('access-control-allow-origin' in reply.headers))
  }
  assert.equal((await world.request('/', { method: 'GET', headers: { host: `localhost:${port}`, origin: null } })).status, 403)
  assert.equal((await world.json('inspect', 'dev')).state, 'running')
  assert.equal((await world.request('/api/pause', { body })).status, 200)
  assert.equal((await world.json('inspect', 'dev')).state, 'paused')
})

test('a bad request gets an error, and the console goes on', async (t) => {
  const world = await World.start(t)
  const sandbox = await world.create('dev')
  for (const [route, body, status] of [
    ['/api/rm', { sandbox }, 404],
    ['/../Cargo.toml', {}, 404],
    ['/api/events', [], 400],
    ['/api/events', { sandbox, filter: {}, count: -1 }, 400],
    ['/api/events', { sandbox, filter: { search: 'x'.repeat(257) }, count: 1 }, 422],
    ['/api/events', { sandbox, filter: { under: 2 ** 50 }, first: 2 ** 53 - 1, count: 2 ** 53 - 1 }, 200],
    ['/api/stop', { sandbox: '../dev' }, 422],
    ['/api/allow', { sandbox, number: 0 }, 422],
    ['/api/apply', { sandbox, digest: '--help', paths: ['\0'] }, 422],
    ['/api/keys', { sandbox, text: 'x' }, 422],
    ['/api/keys', { sandbox, text: 'x'.repeat(1 << 20) }, 413],
    ['/api/sandboxes', {}, 200],
  ]) {
    assert.equal((await world.request(route, { body })).status, status, `${route} ${JSON.stringify(body).slice(0, 99)}`)
  }
  await assert.rejects(world.gabion('console', '--listen', '203.0.113.1:80'), /cannot listen on 203.0.113.1, as it has no TLS/)
  await assert.rejects(world.gabion('console', '--listen', world.url.port), /Address already in use\s+fix: choose another/)
})

test('the token leaves the address bar, and a tab without it shows nothing', async (t) => {
  const world = await World.start(t)
  const page = await world.open(browser)
  await shows(page.locator('#welcome:visible'), /No sandboxes yet/)
  await world.create('private-name')
  assert.equal(page.url(), `${world.url.origin}/`)
  await page.reload()
  await shows(page.locator('#identity'), /private-name/)
  assert.deepEqual(await page.context().cookies(), [])

  const other = await page.context().newPage()
  await other.goto(page.url())
  await shows(other.locator('#trouble'), /token is missing or wrong/)
  assert.doesNotMatch(await other.content(), /private-name/)
  await world.stop()
  await shows(page.locator('#trouble'), /does not answer/)
})

test("a sandbox's page can neither call the console, frame it, nor have its origin", async (t) => {
  const world = await World.start(t)
  world.write({ 'index.html': '<title>served by a sandbox</title>' })
  const sandbox = await world.create('web', '-p', '18080:8000')
  await world.gabion('exec', '--detach', 'web', '--', 'python3', '-m', 'http.server', '--bind', '127.0.0.1')
  const page = await (await world.newContext(browser)).newPage()
  // Even with the console's name and token.
  await eventually(() => page.goto(`http://${world.url.hostname}:18080/`))
  assert.equal(await page.title(), 'served by a sandbox')
  const outcomes = await page.evaluate(async ({ origin, href, token, body }) => {
    const outcome = (promise) => promise.then(() => 'done', () => 'refused')
    const frame = Object.assign(document.createElement('iframe'), { src: href })
    await new Promise((resolve) => document.body.appendChild(frame).addEventListener('load', resolve))
    return [
      await outcome(fetch(`${origin}/api/stop`, { method: 'POST', headers: { authorization: `Bearer ${token}` }, body })),
      await outcome(fetch(`${origin}/main.js`, { mode: 'no-cors' })),
    ]
  }, { origin: world.url.origin, href: world.url.href, token: world.token, body: JSON.stringify({ sandbox }) })
  assert.deepEqual(outcomes, ['refused', 'refused'])
  assert.equal(await page.frames()[1].locator('#sidebar').count(), 0)
  assert.equal((await world.json('inspect', 'web')).state, 'running')

  const { port } = world.url
  await assert.rejects(world.create('rival', '-p', `${port}:8000`), /in use/)
  await assert.rejects(once(net.createServer().unref().listen(port, '::1'), 'listening'), /EADDRINUSE|EADDRNOTAVAIL|EAFNOSUPPORT/)
  // What had the port in between cannot have left a service worker for the next console.
  await world.stop()
  const { url } = await world.startConsole('--listen', port)
  assert.equal(url.port, port)
  assert.notEqual(url.origin, world.url.origin)
})

test("a sandbox's text is shown as text", async (t) => {
  const world = await World.start(t)
  const markup = '<img src=x onerror=alert(1)>'
  const hostile = `${markup}\u202egnp.exe\x1b[2J`
  const spelled = /<img src=x onerror=alert\(1\)>\\u\{202e\}gnp\.exe\\u\{1b\}\[2J/
  await world.create('dev')
  await world.gabion('exec', '-q', 'dev', '--', 'sh', '-c', 'echo "$0" | tee "$0"; echo flag > ./--ignored; touch other', hostile)
  const page = await world.open(browser)
  const isInert = async () => {
    assert.equal(await page.locator('main img, dialog img, #notices img').count(), 0)
    assert.ok(!['\u202e', '\x1b'].some(String.prototype.includes, await page.content()))
  }

  await page.getByRole('button', { name: 'Output' }).click()
  for (const type of ['exec', 'output', 'file']) {
    await page.locator('.event', { has: page.getByText(type, { exact: true }), hasText: spelled }).first().click()
    await shows(page.locator('#detail'), spelled)
    await isInert()
  }

  await press(page, '3')
  await page.locator('.change', { hasText: spelled }).click()
  await shows(page.locator('#patch .line.added'), spelled)
  await isInert()
  await page.locator('.change', { hasText: '--ignored' }).click()
  await page.getByRole('button', { name: 'Apply only this' }).click()
  await agree(page, /--ignored/)
  await shows(page.locator('#notices'), /applied 1 change/)
  assert.deepEqual([world.read('--ignored'), world.has('other')], ['flag\n', false])

  await press(page, '4', 'Enter')
  await page.locator('#typing:focus').waitFor()
  await page.keyboard.insertText(`printf '%s\\342\\200\\256\\033]0;title\\007\\033]8;;http://link.test\\007end\\n' '${markup}'\r`)
  await shows(page.locator('#screen'), /alert\(1\)>\\u\{202e\}end/)
  await isInert()
  assert.deepEqual([await page.title(), await page.locator('a').count()], ['dev · Gabion', 0])
  await assert.rejects(page.evaluate(() => (document.body.innerHTML = '<b>')), /TrustedHTML/)
  await eventually(() => assert.match(world.faults.join(), /Trusted/))
  world.faults = world.faults.filter((fault) => !fault.includes('TrustedHTML'))
})
