// The one published port. It passes /TOKEN/SERVICE/... on, and starts a service that has ended.
// A cookie would not do: browsers send those of 127.0.0.1 to every port, and so to other users' servers.

import { timingSafeEqual } from 'node:crypto'
import http from 'node:http'
import net from 'node:net'
import { pipeline } from 'node:stream'
import { text } from 'node:stream/consumers'

import { askChromium, chromium } from './chromium.mjs'
import { editor } from './editor.mjs'
import { jupyter } from './jupyter.mjs'
import { ensure } from './service.mjs'
import { token } from './state.mjs'

const SERVICES = new Map(Object.entries({ devtools: chromium, jupyter, editor }))
const CHROMIUM_HOST = `${chromium.address.host}:${chromium.address.port}`
const expected = Buffer.from(token())

const refusal = (status, message) => Object.assign(new Error(message), { status })

/** The service, and the request as it is to get it. */
async function route(request, isUpgrade) {
  const [, given = '', name, rest] = /^\/([^/]*)\/([a-z]*)(.*)$/.exec(request.url) ?? []
  if (Buffer.byteLength(given) !== expected.length || !timingSafeEqual(Buffer.from(given), expected)) {
    throw refusal(403, 'this address has no valid token; for the current addresses: gabion workstation --name NAME')
  }
  const service = SERVICES.get(name)
  if (!service) throw refusal(404, `there are only ${[...SERVICES.keys()].join(', ')}`)
  await ensure(service)
  const headers = { ...request.headers }
  let path = service === jupyter ? request.url : rest.replace(/^\/?/, '/')
  if (service === chromium) {
    // Chromium's own guards against web pages, which the token replaces.
    headers.host = CHROMIUM_HOST
    delete headers.origin
    // Its own address changes whenever it starts.
    if (isUpgrade && path === '/')
      path = new URL(JSON.parse(await askChromium('/json/version')).webSocketDebuggerUrl).pathname
  }
  return { service, path, headers }
}

async function passRequest(request, response) {
  const { service, path, headers } = await route(request, false)
  // Its page names its files relative to itself.
  if (request.url === `/${expected}/editor`) return void response.writeHead(308, { location: 'editor/' }).end()
  const reply = await new Promise((resolve, reject) => {
    const options = { method: request.method, path, headers, createConnection: () => net.connect(service.address) }
    const upstream = http.request(options, resolve).on('error', reject)
    response.on('close', () => upstream.destroy())
    request.pipe(upstream)
  })
  if (service === chromium && path.startsWith('/json')) {
    const body = (await text(reply)).replaceAll(CHROMIUM_HOST, () => `${request.headers.host}/${expected}/devtools`)
    response.writeHead(reply.statusCode, { 'content-type': 'application/json' }).end(body)
  } else {
    pipeline(reply, response.writeHead(reply.statusCode, reply.headers), () => {})
  }
}

async function passUpgrade(request, socket, head) {
  const { service, path, headers } = await route(request, true)
  const upstream = net.connect({ ...service.address, noDelay: true })
  const fields = Object.entries(headers).map(([name, value]) => `${name}: ${value}\r\n`)
  upstream.write(`${request.method} ${path} HTTP/1.1\r\n${fields.join('')}\r\n`, 'latin1')
  upstream.write(head)
  pipeline(socket, upstream, socket, () => {})
}

// An upload may take any time.
const server = http.createServer({ requestTimeout: 0, headersTimeout: 60_000 }, (request, response) => {
  passRequest(request, response).catch(({ status = 502, message }) => {
    if (response.headersSent) response.destroy()
    else response.writeHead(status, { 'content-type': 'text/plain; charset=utf-8' }).end(`${message}\n`)
  })
})
server.on('upgrade', (request, socket, head) => {
  socket.on('error', () => socket.destroy())
  passUpgrade(request, socket, head).catch(({ status = 502, message }) => {
    socket.end(`HTTP/1.1 ${status} ${http.STATUS_CODES[status]}\r\nconnection: close\r\n\r\n${message}\n`, () =>
      socket.destroy(),
    )
  })
})
server.listen(Number(process.argv[2]), '127.0.0.1')
