// What the programs share. It is in memory, so that no restart, snapshot or image carries the token on.

import { randomBytes } from 'node:crypto'
import fs from 'node:fs'

const DIRECTORY = '/dev/shm/workstation'

export function statePath(name) {
  // Commands may run as any user, and the users of one sandbox are no wall between each other.
  if (fs.mkdirSync(DIRECTORY, { recursive: true })) fs.chmodSync(DIRECTORY, 0o777)
  return `${DIRECTORY}/${name}`
}

/** Writes a whole file at once. `place` is `fs.renameSync`, or `fs.linkSync` to fail if it exists. */
export function writeState(name, content, place = fs.renameSync) {
  const draft = statePath(`${name}.${process.pid}`)
  fs.writeFileSync(draft, content)
  try {
    place(draft, statePath(name))
  } finally {
    fs.rmSync(draft, { force: true })
  }
  return statePath(name)
}

/** The first to ask makes it. */
export function token() {
  try {
    writeState('token', randomBytes(16).toString('hex'), fs.linkSync)
  } catch (error) {
    if (error.code !== 'EEXIST') throw error
  }
  return fs.readFileSync(statePath('token'), 'utf8')
}
