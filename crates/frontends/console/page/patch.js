// One changed file or ref, as a row and in full.

import { el, preformatted } from './dom.js'
import { size } from './format.js'

/**
 * As in `gabion diff --json`, with the `lines` of its hunks.
 * @typedef {Record<string, any> & {path: string, lines?: string[]}} Change
 */

/** @type {Record<string, string>} */
const KINDS = { '+': 'added', '-': 'deleted', '@': 'hunk', '\\': 'remark' }

/** Whether `apply` with no path brings it over. @param {Change} change */
export function isPlain({ held_back, conflict, on_branch }) {
  return !held_back && (!conflict || on_branch)
}

/** @param {Change} change */
export function title({ path, directory, renamed_from, summary }) {
  return summary?.replace(/ {2,}/g, ' ') ?? `${renamed_from ? `${renamed_from} → ` : ''}${path}${directory ? '/' : ''}`
}

/** @param {Change} change */
export function changeRow(change) {
  const kind = change.ref ? 'git' : change.renamed_from ? 'renamed' : change.kind
  const tally = (/** @type {string} */ sign) => {
    const lines = change.lines?.filter((line) => line[0] === sign).length
    return !!lines && el(`span.lines.${KINDS[sign]}`, `${sign}${lines}`)
  }
  const letter = el(`span.kind.${kind}`, kind[0].toUpperCase())
  letter.ariaLabel = kind
  const tag = !isPlain(change) && (change.held_back ? el('span.tag.warning', 'held back') : el('span.tag.bad', 'conflict'))
  return el('div.change', letter, el('span.subject', title(change)), tag || [tally('+'), tally('-')])
}

/** @param {Change} change @param {string} name The sandbox's. */
export function changeInFull(change, name) {
  const { type, old_type, mode, old_mode } = change
  const warnings = [
    change.held_back && `${change.is_never_applied ? 'Never applied' : 'Held back'}: ${change.reason}.`,
    change.mark && `Read it closely: ${change.mark}.`,
    change.conflict && !change.on_branch && (change.in_use
      ? 'Conflict: one of your programs has this open for writing, or locked.'
      : 'Conflict: you have changed this too, and the two cannot be merged.'),
    change.has_raw_name && `Its name is not UTF-8. To apply it alone, use: gabion apply -i ${name}`,
    change.is_cut && `Not all of this change is shown. See the rest with: gabion diff ${name}`,
  ]
  const remarks = [
    change.merged && 'Merged with your own edits.',
    change.on_branch && 'It arrives only on its branch.',
    change.database && `It is applied together with the other files of the database ${change.database}.`,
    change.is_binary && `A binary file${change.size === null ? '' : ` of ${size(change.size)}`}.`,
    type && old_type && type !== old_type ? `A ${old_type} becomes a ${type}.` : type === 'symlink' && 'A symbolic link.',
    type === 'file' && mode !== (old_mode ?? '644') && `Mode ${old_mode ? `${old_mode} to ` : ''}${mode}.`,
  ]
  const commits = /** @type {Record<string, string>[]} */ (change.commits ?? [])
  return [
    ...warnings.map((text) => text && el('p.callout.warning', text)),
    ...remarks.map((text) => text && el('p.callout', text)),
    ...commits.map(({ id, subject, author }) => el('p.commit', el('code', id.slice(0, 10)), subject, el('span.aside', author))),
    el('div.hunks', hunks(change.lines ?? [])),
    .../** @type {Record<string, any>[]} */ (change.contents ?? []).flatMap(refContent),
  ]
}

/** A commit's own text, or one of its files. @param {Record<string, any>} content */
function refContent({ heading, text, path, notes, is_binary, lines }) {
  if (heading) return [el('p.commit', el('code', heading)), el('div.hunks', text.map(objectLine))]
  const aside = [notes, is_binary && 'binary'].filter(Boolean).join(', ')
  return [el('p.commit', el('code', path), el('span.aside', aside)), el('div.hunks', hunks(lines))]
}

/** @param {string} line */
function objectLine(line) {
  return el('div.line.remark', el('span.number'), el('span.number'), el('span.code', preformatted(line)))
}

/** @param {string[]} lines */
function hunks(lines) {
  let [before, after] = [0, 0]
  return lines.map((line) => {
    const kind = KINDS[line[0]] ?? 'context'
    if (kind === 'hunk') [before, after] = (/-(\d+).*\+(\d+)/.exec(line) ?? []).slice(1).map(Number)
    const old = (kind === 'context' || kind === 'deleted') && before++
    const now = (kind === 'context' || kind === 'added') && after++
    return el(`div.line.${kind}`, el('span.number', old), el('span.number', now), el('span.code', preformatted(line)))
  })
}
