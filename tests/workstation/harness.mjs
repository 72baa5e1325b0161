// The real binary, with a scratch home and project for each file of tests. `run` provides the namespace.

import assert from 'node:assert/strict'
import { execFile } from 'node:child_process'
import fs from 'node:fs'
import os from 'node:os'
import { after } from 'node:test'
import { setTimeout as sleep } from 'node:timers/promises'

import { chromium } from 'playwright-core'

assert.deepEqual(Object.keys(os.networkInterfaces()), ['lo'], 'these tests run through tests/workstation/run')

export const scratch = fs.mkdtempSync(`${os.tmpdir()}/test-`)
export const project = `${scratch}/project`
export const binary = process.env.GABION_TEST_BINARY
export const environment = { PATH: process.env.PATH, HOME: `${scratch}/home`, GABION_HOME: process.env.GABION_HOME }
for (const directory of [project, environment.HOME]) fs.mkdirSync(directory)

const names = new Set()
after(() => gabion('rm', '--force', ...names))

/** A name for a sandbox, which is removed after the tests. */
export function nameFor(purpose) {
  const name = `${purpose}-${process.pid}`
  names.add(name)
  return name
}

export function gabion(...words) {
  return new Promise((resolve) => {
    const options = { cwd: project, env: environment, maxBuffer: 64 << 20 }
    const done = (error, stdout, stderr) => resolve({ code: error ? (error.code ?? error.signal) : 0, stdout, stderr })
    execFile(binary, words, options, done).stdin.end()
  })
}

export async function succeeds(running) {
  const { code, stdout, stderr } = await running
  assert.equal(code, 0, stderr)
  return stdout
}

export async function fails(running, code, message) {
  const ended = await running
  assert.match(ended.stderr, message)
  assert.deepEqual([ended.code, ended.stdout], [code, ''])
}

export async function eventually(check, seconds = 60) {
  for (const deadline = Date.now() + seconds * 1000; ; await sleep(200)) {
    try {
      return await check()
    } catch (error) {
      if (Date.now() > deadline) throw error
    }
  }
}

/** Its name and addresses. */
export const workstation = async (name, ...flags) =>
  JSON.parse(await succeeds(gabion('workstation', '--name', name, '--json', ...flags)))

export const inside = (name, script) => succeeds(gabion('exec', name, '--', 'sh', '-c', script))

export const browse = (name, request) => gabion('exec', '-q', name, '--', 'gabion-browser', JSON.stringify(request))

export async function records(name, ...flags) {
  const lines = await succeeds(gabion('log', name, '--json', ...flags))
  return lines
    .split('\n')
    .filter(Boolean)
    .map((line) => JSON.parse(line))
}

/** Serves the project at http://localhost:8000 inside. */
export async function serveProject(name) {
  await succeeds(gabion('exec', '--detach', name, '--', 'python3', '-m', 'http.server', '8000'))
  await eventually(() => inside(name, 'curl --silent --fail localhost:8000'))
}

/** Gives `work` a new tab of the workstation's Chromium, through Playwright. */
export async function withPage(devtools, work) {
  const browser = await chromium.connectOverCDP(devtools)
  const page = await browser.contexts()[0].newPage()
  page.setDefaultTimeout(120_000)
  try {
    return await work(page)
  } finally {
    await page.close()
    await browser.close()
  }
}
