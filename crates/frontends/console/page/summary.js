// What a sandbox is and what it uses, with the buttons that pause, stop and start it.

import { call } from './api.js'
import { button, byId, el, escaped, fill, update } from './dom.js'
import { ago, baseName, commandLine, size } from './format.js'
import { complain, confirm } from './notices.js'
import { isUp, stateDot } from './sidebar.js'

/** @typedef {import('./sidebar.js').Sandbox} Sandbox @typedef {import('./sidebar.js').Usage} Usage */

const SAMPLES = 30
/** @type {Record<string, string[]>} */
const ACTIONS = { running: ['Pause', 'Stop'], paused: ['Resume', 'Stop'], stopped: ['Start'] }
/**
 * A graph's top is `least` or more, so that a little does not look like a lot. `scale` turns a limit into a reading.
 * @type {{label: string, limit: string, scale: number, least: number, read: (usage: Usage) => number, show: (value: number) => string}[]}
 */
const METERS = [
  { label: 'CPU', limit: 'cpus', scale: 100, least: 100, read: (usage) => usage.cpu_percent, show: (value) => `${Math.round(value)}%` },
  { label: 'Memory', limit: 'memory_bytes', scale: 1, least: 1 << 30, read: (usage) => usage.memory_bytes, show: size },
  { label: 'Processes', limit: 'pids', scale: 1, least: 16, read: (usage) => usage.pids, show: (value) => value.toLocaleString('en') },
  { label: 'Disk', limit: 'disk_bytes', scale: 1, least: 1 << 30, read: (usage) => usage.disk_bytes, show: size },
]

export class Summary {
  /** The latest samples, by name. @type {Map<string, Usage[]>} */
  #history = new Map()
  #onChange

  /** @param {() => void} onChange */
  constructor(onChange) {
    this.#onChange = onChange
  }

  /** @param {Usage[]} usage */
  setUsage(usage) {
    this.#history = new Map(usage.map((now) => [now.name, [...(this.#history.get(now.name) ?? []), now].slice(-SAMPLES)]))
  }

  /** @param {Sandbox} sandbox */
  draw(sandbox) {
    const { id, name, state, workspace, created, command, exit_code } = sandbox
    const facts = [
      workspace && baseName(workspace),
      sandbox.isolation && `${sandbox.isolation} isolation`,
      sandbox.image,
      sandbox.parent && `child of ${sandbox.parent}`,
      created && `created ${ago(created)}`,
      !sandbox.lasting && command && commandLine(command).slice(0, 300),
      state === 'removed' && 'only its log is left',
    ]
    update(byId('identity'), [sandbox, facts], () => {
      const line = el('p.note', facts.filter(Boolean).join(' · '))
      line.title = escaped(workspace ?? '')
      return [el('h1', name), el('span.state', stateDot(sandbox), state, !!exit_code && ` with ${exit_code}`), line]
    })
    const actions = byId('actions')
    const hadFocus = actions.contains(document.activeElement)
    update(actions, [id, state], () => (ACTIONS[state] ?? []).map((label) => button('button', label, () => this.#act(sandbox, label))))
    if (hadFocus && !actions.contains(document.activeElement)) actions.querySelector('button')?.focus()
    const samples = (isUp(sandbox) && this.#history.get(name)) || []
    byId('usage').hidden = !isUp(sandbox)
    fill(byId('usage'), METERS.map((meter) => drawMeter(meter, samples)))
  }

  /** @param {Sandbox} sandbox @param {string} label */
  async #act(sandbox, label) {
    if (label === 'Stop' && !(await confirm(`Stop ${sandbox.name}?`, ['All its processes end.'], 'Stop'))) return
    const actions = byId('actions')
    actions.ariaBusy = 'true'
    await call(label.toLowerCase(), { sandbox: sandbox.id }).catch(complain)
    actions.ariaBusy = 'false'
    this.#onChange()
  }
}

/** @param {typeof METERS[number]} meter @param {Usage[]} samples */
function drawMeter({ label, limit, scale, least, read, show }, samples) {
  const latest = samples.at(-1)
  const most = (latest?.limits?.[limit] ?? NaN) * scale
  const peak = Math.max(...samples.map(read), Math.min(least, most || least))
  const bars = samples.map((sample) => {
    const bar = el('i')
    bar.style.height = `${(100 * read(sample)) / peak}%`
    return bar
  })
  return el(
    latest && read(latest) > 0.9 * most ? 'div.meter.full' : 'div.meter',
    el('span.label', label),
    el('span.reading', el('b', latest ? show(read(latest)) : '–'), most > 0 && ` of ${show(most)}`),
    el('span.bars', bars),
  )
}
