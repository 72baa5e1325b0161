// Numbers, times and commands as people read them.

const UNITS = ['B', 'KiB', 'MiB', 'GiB', 'TiB']

/** @param {number} bytes */
export function size(bytes) {
  const power = Math.min(Math.floor(Math.log2(Math.max(bytes, 1)) / 10), UNITS.length - 1)
  const number = bytes / 1024 ** power
  return `${Number(number.toFixed(number < 100 ? 1 : 0))} ${UNITS[power]}`
}

/** @param {number} number @param {string} noun */
export function count(number, noun) {
  return `${number.toLocaleString('en')} ${noun}${number === 1 ? '' : 's'}`
}

/** @param {unknown} time */
export function clock(time) {
  const date = new Date(String(time))
  if (Number.isNaN(date.getTime())) return ''
  return `${date.toTimeString().slice(0, 8)}.${String(date.getMilliseconds()).padStart(3, '0')}`
}

/** @param {string} time */
export function ago(time) {
  const minutes = Math.floor((Date.now() - Date.parse(time)) / 60_000)
  if (!(minutes >= 1)) return 'just now'
  if (minutes < 60) return `${minutes} min ago`
  return minutes < 48 * 60 ? `${Math.floor(minutes / 60)} h ago` : `${Math.floor(minutes / 1440)} days ago`
}

/** Quoted as for a shell, so that the ends of each argument show. @param {unknown[]} words */
export function commandLine(words) {
  const quote = (/** @type {string} */ word) => (word.includes("'") && !/["$`\\]/.test(word) ? `"${word}"` : `'${word.replaceAll("'", "'\\''")}'`)
  return words.map(String).map((word) => (/^[\p{L}\p{N}_\-./:=,@%+…]+$/u.test(word) ? word : quote(word))).join(' ')
}

/** @param {string} path */
export function baseName(path) {
  return path.slice(path.lastIndexOf('/') + 1)
}
