// A record of the log as a row, and in full. One of an unknown type shows its fields.

import { el, preformatted } from './dom.js'
import { commandLine } from './format.js'

/** @typedef {Record<string, any>} Fields @typedef {import('./dom.js').Child} Child */

/** The fields that come first in full, from the bottom up. */
const LEADING = ['reason', 'allowed', 'port', 'host', 'path', 'argv', 'tool', 'event', 'ppid', 'pid', 'time']

/** @param {...unknown} parts */
const aside = (...parts) => el('span.aside', parts.filter(Boolean).join(' · '))
/** @param {unknown} value */
const plain = (value) => (typeof value === 'string' ? value : JSON.stringify(value))
/** @param {Fields} fields */
const destination = ({ host, port }) => (String(host).includes(':') ? `[${host}]:${port}` : `${host}:${port}`)
/** @param {string} label @param {string[] | undefined} values */
const listed = (label, values) => values?.length && `${label} ${values.join(', ')}`

/** The first child is the subject. @type {Record<string, [group: string, describe: (fields: Fields) => Child[]]>} */
const TYPES = {
  exec: ['commands', ({ argv, truncated }) => [commandLine(argv) + (truncated ? ' …' : '')]],
  exit: ['commands', ({ code, signal }) => [el(code ? 'span.bad' : 'span', `status ${code}`), aside(signal && `signal ${signal}`)]],
  output: ['output', ({ text, stream, truncated }) => [text.replace(/\r?\n$/, ''), aside(stream, truncated && 'the rest was not kept')]],
  file: ['files', ({ path, kind, held_back }) => [path, aside(kind), held_back && el('span.tag.warning', 'held back')]],
  dns: ['network', ({ host, query }) => [host, aside(query)]],
  connect: ['network', (fields) => [fields.inbound ? `from the host to port ${fields.port}` : destination(fields), aside(fields.reason)]],
  http: ['network', (fields) => [`${fields.method} ${destination(fields)}${fields.path}`, aside(fields.status, listed('with', fields.secrets), fields.reason)]],
  limit: ['other', ({ message }) => [el('span.bad', message)]],
  policy: ['other', ({ allow, deny, secrets }) => [listed('allows', allow) || 'allows no host', aside(listed('denies', deny), listed('secrets', secrets))]],
  lifecycle: ['other', ({ event, message }) => [event, aside(message)]],
  mcp: ['other', (fields) => [`${fields.server} ${fields.tool}`, aside(fields.reason, fields.arguments && plain(fields.arguments))]],
  child: ['other', ({ name }) => [name, aside('a child sandbox')]],
}

/** @param {Fields} record */
function generic(record) {
  const fields = Object.entries(record).filter(([name]) => !['time', 'type', 'pid', 'allowed'].includes(name))
  return [fields.map(([name, value]) => `${name}=${plain(value)}`).join(' ')]
}

/** @param {Fields} record */
export function badge({ type }) {
  return el(`span.type.${Object.hasOwn(TYPES, type) ? TYPES[type][0] : 'other'}`, type)
}

/** @param {Fields} record */
export function describe(record) {
  let parts
  try {
    parts = Object.hasOwn(TYPES, record.type) ? TYPES[record.type][1](record) : generic(record)
  } catch {
    // Another version's record may lack a field.
    parts = generic(record)
  }
  const [subject, ...rest] = parts
  // In front, where no length of text can push it out of view.
  return el('span.what', record.allowed === false && el('span.tag.bad', 'blocked'), el('span.subject', subject), rest)
}

/** @param {Fields} record */
export function fieldsOf(record) {
  /** @param {string} name @param {any} value */
  const show = (name, value) => {
    if (name === 'argv' && Array.isArray(value)) return [commandLine(value)]
    if (typeof value === 'string') return name === 'text' ? preformatted(value) : [value]
    return preformatted(JSON.stringify(value, null, 2))
  }
  const fields = Object.entries(record).filter(([name, value]) => name !== 'type' && value?.length !== 0)
  fields.sort(([left], [right]) => LEADING.indexOf(right) - LEADING.indexOf(left))
  return el('dl', fields.flatMap(([name, value]) => [el('dt', name), el('dd', show(name, value))]))
}
