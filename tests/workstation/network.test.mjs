// Chromium under the network policy, with servers on the namespace's loopback.

import assert from 'node:assert/strict'
import { execFileSync } from 'node:child_process'
import fs from 'node:fs'
import https from 'node:https'
import { before, test } from 'node:test'

import {
  browse,
  environment,
  eventually,
  fails,
  gabion,
  nameFor,
  records,
  scratch,
  succeeds,
  withPage,
  workstation,
} from './harness.mjs'

const name = nameFor('network')
const open = (url) => browse(name, { action: 'open', url })
let station

/** Returns the file of the CA that it makes for its certificate. */
function serve(port, hosts) {
  const [key, cert] = ['key', 'crt'].map((ending) => `${scratch}/${port}.${ending}`)
  const extensions = [`subjectAltName=${hosts.map((host) => `DNS:${host}`)}`, 'basicConstraints=CA:FALSE']
  const make = (...words) =>
    execFileSync('openssl', ['req', '-x509', '-newkey', 'rsa:2048', '-nodes', '-days', '2', ...words], {
      stdio: 'ignore',
    })
  make('-subj', `/CN=Authority ${port}`, '-keyout', `${key}.ca`, '-out', `${cert}.ca`)
  make(
    '-subj',
    '/CN=Server',
    '-keyout',
    key,
    '-out',
    cert,
    '-CA',
    `${cert}.ca`,
    '-CAkey',
    `${key}.ca`,
    ...extensions.flatMap((text) => ['-addext', text]),
  )
  const answer = (request, response) =>
    response.setHeader('content-type', 'text/html').end(`<title>At ${request.headers.host}</title>`)
  const server = https.createServer({ key: fs.readFileSync(key), cert: fs.readFileSync(cert) }, answer)
  server
    .on('connection', (socket) => socket.unref())
    .listen(port, '127.0.0.1')
    .unref()
  return `${cert}.ca`
}

before(async () => {
  environment.SSL_CERT_FILE = serve(443, ['opened.test', 'passed.test'])
  serve(8443, ['stranger.test'])
  const rules = ['GET opened.test/docs/**', 'passed.test', 'stranger.test:8443', '127.0.0.1:443', '127.0.0.1:8443']
  station = await workstation(name, ...rules.flatMap((rule) => ['--allow', rule]))
})

test('a host that is not allowed is refused and logged, for both kinds of client', async () => {
  await fails(
    open('http://blocked.test/'),
    1,
    new RegExp(`network policy blocks it.*gabion allow ${name} blocked.test`),
  )
  await withPage(station.devtools, (page) => assert.rejects(page.goto('https://other.test/'), /ACCESS_DENIED/))
  await eventually(async () => {
    const refused = (await records(name, '--type', 'connect')).filter((record) => !record.allowed)
    assert.deepEqual(
      [...new Set(refused.map(({ host, port }) => `${host}:${port}`))],
      ['blocked.test:80', 'other.test:443'],
    )
  }, 5)
})

test("it trusts the sandbox's CA, also the new one after a restart, and rules on requests hold", async () => {
  assert.match(await succeeds(open('https://opened.test/docs/a')), /Title: At opened.test/)
  assert.match(await succeeds(open('https://opened.test/admin')), /Status: 403/)
  await succeeds(gabion('stop', name))
  await workstation(name)
  assert.match(await succeeds(open('https://opened.test/docs/b')), /Title: At opened.test/)
})

test("it trusts the user's CA, and no stranger's", async () => {
  assert.match(await succeeds(open('https://passed.test/')), /Title: At passed.test/)
  await fails(open('https://stranger.test:8443/'), 1, /ERR_CERT_AUTHORITY_INVALID/)
})

test('a denial holds at once', async () => {
  await succeeds(gabion('deny', name, 'passed.test'))
  await fails(open('https://passed.test/other'), 1, /network policy blocks it/)
})
