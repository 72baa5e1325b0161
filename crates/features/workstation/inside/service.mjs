// Starts a service unless it is running. A service has a `name`, the `address` that it listens on, and a
// `prepare()` that returns its command.

import { spawn } from 'node:child_process'
import fs from 'node:fs'
import net from 'node:net'
import { setTimeout as sleep } from 'node:timers/promises'

import { statePath } from './state.mjs'

const TIMEOUT_SECONDS = 120
/** What `flock` exits with while another copy starts or ends. */
const LOCKED = 75

const starting = new Map()

function isListening(address) {
  return new Promise((resolve) => {
    const socket = net.connect(address, () => {
      socket.destroy()
      resolve(true)
    })
    socket.on('error', () => resolve(false))
  })
}

/** The result gets an `end` when the process has one. */
function launch(service, log) {
  const output = fs.openSync(log, 'a')
  const lock = ['--nonblock', '--close', `--conflict-exit-code=${LOCKED}`, statePath(`${service.name}.lock`)]
  const child = spawn('flock', [...lock, ...service.prepare()], { detached: true, stdio: ['ignore', output, output] })
  fs.closeSync(output)
  const attempt = {}
  child.on('error', (error) => (attempt.end = error.message))
  child.on('exit', (code, signal) => (attempt.end = signal ?? code))
  child.unref()
  return attempt
}

async function start(service) {
  const log = `/tmp/workstation-${process.getuid()}-${service.name}.log`
  const failure = (what) => {
    const lastLines = fs.readFileSync(log, 'utf8').trim().slice(-1000)
    return new Error(`${service.name} ${what}; it may need more --memory or --pids. ${log} ends with:\n${lastLines}`)
  }
  const deadline = performance.now() + TIMEOUT_SECONDS * 1000
  let attempt
  while (!(await isListening(service.address))) {
    if (performance.now() > deadline) throw failure(`did not start in ${TIMEOUT_SECONDS} s`)
    if (!attempt || attempt.end === LOCKED) attempt = launch(service, log)
    else if (attempt.end !== undefined) throw failure(`ended as it started (${attempt.end})`)
    await sleep(50)
    if (attempt.end === LOCKED) await sleep(500)
  }
}

export function ensure(service) {
  if (!starting.has(service))
    starting.set(
      service,
      start(service).finally(() => starting.delete(service)),
    )
  return starting.get(service)
}
