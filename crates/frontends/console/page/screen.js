// Draws a terminal's screen from the server's runs of text.

import { el, update } from './dom.js'

/** @typedef {{text: string, colour?: number, background?: number, marks?: string[]}} Run */

const RGB = 1 << 24

/** A place in xterm's palette, or red, green and blue. @param {number} colour */
function css(colour) {
  if (colour >= RGB) return `#${(colour - RGB).toString(16).padStart(6, '0')}`
  if (colour < 16) return `var(--ansi-${colour})`
  const cube = [36, 6, 1].map((step) => Math.floor((colour - 16) / step) % 6).map((level) => level && 55 + 40 * level)
  return `rgb(${(colour < 232 ? cube : Array(3).fill(8 + 10 * (colour - 232))).join(' ')})`
}

/** @param {Run} run */
function span({ text, colour, background, marks = [] }) {
  const element = el(['span', ...marks].join('.'), text)
  if (colour !== undefined) element.style.setProperty('--ink', css(colour))
  if (background !== undefined) element.style.setProperty('--paper', css(background))
  return element
}

/** @param {HTMLElement} screen @param {Run[][]} lines */
export function drawScreen(screen, lines) {
  while (screen.children.length > lines.length) screen.lastElementChild?.remove()
  lines.forEach((runs, row) => update(screen.children[row] ?? screen.appendChild(el('div')), runs, () => runs.map(span)))
}
