// The log of a long build: five events for each of 200,000 programs, and 2,000 blocked hosts.

import fs from 'node:fs'

export const LONG_LOG_EVENTS = 1_000_000
const PROGRAMS = LONG_LOG_EVENTS / 5
/** Every hundredth program starts the next 99. */
const FAMILY = 100

export function writeLongLog(path) {
  const file = fs.openSync(path, 'w')
  for (let first = 0; first < PROGRAMS; first += FAMILY) {
    const time = new Date(Date.UTC(2026, 0, 1) + first * 20).toISOString()
    let lines = ''
    for (let unit = first; unit < first + FAMILY; unit++) {
      const [pid, isFirst] = [unit + 2, unit === first]
      const [ppid, argv] = unit === 0 ? [1, ['make', 'all']] : [isFirst ? 2 : first + 2, ['cc', '-c', `src/unit-${unit}.c`]]
      const records = [
        { time, type: 'exec', pid, ppid, path: `/usr/bin/${argv[0]}`, argv, cwd: '/home/user/shop' },
        { time, type: 'connect', pid, host: isFirst ? `host-${unit}.test` : 'cache.test', port: 443, allowed: !isFirst },
        { time, type: 'file', path: `out/unit-${unit}.o`, kind: 'added', held_back: false },
        { time, type: 'exit', pid, code: 0 },
        { time, type: 'output', pid, stream: 'stdout', text: `line ${unit * 5 + 4}\n` },
      ]
      lines += `${records.map((record) => JSON.stringify(record)).join('\n')}\n`
    }
    fs.writeSync(file, lines)
  }
  fs.closeSync(file)
}
