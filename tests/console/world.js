// A scratch home with a project, a console for it, and Chromium.

import assert from 'node:assert/strict'
import { execFile, spawn } from 'node:child_process'
import { once } from 'node:events'
import fs from 'node:fs'
import http from 'node:http'
import os from 'node:os'
import path from 'node:path'
import { createInterface } from 'node:readline'
import { setTimeout as sleep } from 'node:timers/promises'
import { promisify } from 'node:util'
import { chromium } from 'playwright-core'

const BINARY = process.env.GABION_TEST_BINARY
// Only a failure waits this long.
const PATIENCE = 60_000

export function launchBrowser() {
  return chromium.launch({ executablePath: process.env.GABION_TEST_CHROMIUM, args: ['--disable-gpu', '--disable-quic'] })
}

/** Retries until the assertions hold. */
export async function eventually(check) {
  for (const began = Date.now(); ; await sleep(50)) {
    try {
      return await check()
    } catch (error) {
      if (Date.now() - began > PATIENCE) throw error
    }
  }
}

export const shows = (locator, pattern) => eventually(async () => assert.match(await locator.textContent(), pattern))

/** Of the timeline's rows. */
export const subjects = (page) => page.locator('.event .subject').allTextContents()
export const lists = (page, expected) => eventually(async () => assert.deepEqual(await subjects(page), expected))

export class World {
  home = fs.mkdtempSync(path.join(os.tmpdir(), 'home-'))
  project = path.join(this.home, 'shop')
  env = { PATH: '/usr/bin:/bin', HOME: this.home, GABION_HOME: path.join(this.home, 'state'), SHELL: '/bin/bash', LANG: 'C.UTF-8' }
  #cleanUps = []
  /** Errors of the page's scripts, breaches of its content policy, and requests to any other origin. */
  faults = []

  /** With a test's context, it ends with that test. */
  static async start(test) {
    const world = new World()
    test?.after(() => world.end())
    fs.mkdirSync(world.project)
    Object.assign(world, await world.startConsole())
    return world
  }

  async startConsole(...flags) {
    const child = spawn(BINARY, ['console', '--json', ...flags], { env: this.env, stdio: ['ignore', 'pipe', 'inherit'] })
    const exited = once(child, 'exit')
    const stop = () => (child.kill(), exited)
    this.#cleanUps.push(stop)
    const [line] = await once(createInterface(child.stdout), 'line')
    const url = new URL(JSON.parse(line).url)
    return { url, token: url.hash.replace('#token=', ''), pid: child.pid, stop }
  }

  async end() {
    for (const cleanUp of this.#cleanUps.reverse()) await cleanUp()
    const names = (await this.json('ls', '--all')).map(({ name }) => name)
    if (names.length > 0) await this.gabion('rm', '--force', ...names)
    assert.deepEqual(this.faults, [])
  }

  async #run(program, words) {
    const running = promisify(execFile)(program, words, { env: this.env, cwd: this.project, maxBuffer: 1 << 26 })
    running.child.stdin.end()
    return (await running).stdout
  }

  gabion = (...words) => this.#run(BINARY, words)
  host = (script) => this.#run('sh', ['-ec', script])
  inside = (name, script) => this.gabion('exec', '-q', name, '--', 'sh', '-ec', script)
  json = async (...words) => JSON.parse(await this.gabion(...words, '--json'))
  /** Returns its id. */
  create = async (name, ...flags) => (await this.json('create', '-q', '--name', name, ...flags)).id
  read = (file) => fs.readFileSync(path.join(this.project, file), 'utf8')
  has = (file) => fs.existsSync(path.join(this.project, file))
  logPath = (id, name) => path.join(this.env.GABION_HOME, 'logs', `${id}.${name}.jsonl`)

  write(files) {
    for (const [file, text] of Object.entries(files)) {
      fs.mkdirSync(path.dirname(path.join(this.project, file)), { recursive: true })
      fs.writeFileSync(path.join(this.project, file), text)
    }
  }

  /** From now on, a proxy on loopback answers for every host that a new sandbox is allowed. */
  async startUpstream() {
    const server = http.createServer((request, reply) => reply.end(`hello from ${request.headers.host}`))
    server.on('connect', (_, socket) => {
      socket.write('HTTP/1.1 200 OK\r\n\r\n')
      server.emit('connection', socket)
    })
    await once(server.listen(0, '127.0.0.1').unref(), 'listening')
    this.env.http_proxy = `http://127.0.0.1:${server.address().port}`
  }

  /** As the page would, unless `headers` says otherwise. One that is null is left out. */
  async request(route, { body = {}, headers = {}, method = 'POST' } = {}) {
    const all = { host: this.url.host, origin: this.url.origin, authorization: `Bearer ${this.token}`, ...headers }
    const sent = Object.fromEntries(Object.entries(all).filter(([, value]) => value !== null))
    const request = http.request({ host: '127.0.0.1', port: this.url.port, path: route, method, headers: sent, agent: false })
    request.end(method === 'POST' ? JSON.stringify(body) : undefined)
    const [reply] = await once(request, 'response')
    request.on('error', () => {})
    return { status: reply.statusCode, headers: reply.headers, text: Buffer.concat(await reply.toArray()).toString() }
  }

  async newContext(browser, options) {
    const context = await browser.newContext({ viewport: { width: 1280, height: 800 }, ...options })
    context.setDefaultTimeout(PATIENCE)
    this.#cleanUps.push(() => context.close())
    return context
  }

  async open(browser, options) {
    const page = await (await this.newContext(browser, options)).newPage()
    page.on('pageerror', (error) => this.faults.push(error.stack))
    page.on('console', (message) => /Content.Security|Trusted/i.test(message.text()) && this.faults.push(message.text()))
    page.on('request', (request) => new URL(request.url()).origin === this.url.origin || this.faults.push(request.url()))
    await page.goto(this.url.href)
    await page.locator('#identity h1, #welcome:visible').first().waitFor()
    return page
  }
}

export async function press(page, ...keys) {
  for (const key of keys) await page.keyboard.press(key)
}

/** Agrees to the page's question, by keyboard. */
export async function agree(page, question) {
  await shows(page.locator('#question[open]'), question)
  await press(page, 'Tab', 'Enter')
}
