// What a key sends to a terminal, as xterm has it.

/** @type {Record<string, string>} */
const PLAIN = { Enter: '\r', Tab: '\t', Backspace: '\x7f', Escape: '\x1b' }
/** @type {Record<string, string>} */
const LETTERED = { ArrowUp: 'A', ArrowDown: 'B', ArrowRight: 'C', ArrowLeft: 'D', Home: 'H', End: 'F', F1: 'P', F2: 'Q', F3: 'R', F4: 'S' }
/** @type {Record<string, number>} */
const NUMBERED = { Insert: 2, Delete: 3, PageUp: 5, PageDown: 6, F5: 15, F7: 18, F8: 19, F9: 20, F10: 21 }

/**
 * Null for a key that is the browser's, or that arrives as text.
 * @param {KeyboardEvent} event @param {boolean} isApplicationCursor
 */
export function sequenceFor(event, isApplicationCursor) {
  const { key, shiftKey, altKey, ctrlKey } = event
  const isPaste = (key === 'Insert' && shiftKey) || (ctrlKey && key.toLowerCase() === 'v')
  if (event.metaKey || event.isComposing || event.getModifierState('AltGraph') || isPaste) return null
  const modifiers = 1 + Number(shiftKey) + 2 * Number(altKey) + 4 * Number(ctrlKey)
  const prefix = altKey ? '\x1b' : ''
  if (key === 'Tab' && shiftKey) return '\x1b[Z'
  if (key in PLAIN) return prefix + PLAIN[key]
  if (key in NUMBERED) return `\x1b[${NUMBERED[key]}${modifiers > 1 ? `;${modifiers}` : ''}~`
  if (key in LETTERED) {
    if (modifiers > 1) return `\x1b[1;${modifiers}${LETTERED[key]}`
    return `\x1b${isApplicationCursor || key[0] === 'F' ? 'O' : '['}${LETTERED[key]}`
  }
  if (ctrlKey) {
    const isControl = shiftKey ? /^[@^_]$/.test(key) : /^[a-z [\\]$/i.test(key)
    return isControl ? prefix + String.fromCharCode(key.charCodeAt(0) & 31) : null
  }
  return altKey && /^[ -~]$/.test(key) ? prefix + key : null
}

/** With no escape character left, pasted text cannot end its own brackets. @param {string} text @param {boolean} isBracketed */
export function pasted(text, isBracketed) {
  const lines = text.replace(/\r?\n/g, '\r').replace(/(?![\r\t])\p{Cc}/gu, '')
  return isBracketed ? `\x1b[200~${lines}\x1b[201~` : lines
}
