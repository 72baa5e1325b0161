#!/usr/local/bin/node
// `gabion-browser JSON`: one action on Chromium's current tab.

import * as actions from './actions.mjs'
import { chromium } from './chromium.mjs'
import { ensure } from './service.mjs'

/** The type of each action's fields. One that ends in `?` may be left out. */
const FIELDS = {
  open: { url: 'string' },
  click: { selector: 'string' },
  type: { selector: 'string', text: 'string', submit: 'boolean?' },
  read: { selector: 'string?' },
  screenshot: {},
}
const USAGE = `give one JSON object whose action is one of ${Object.keys(FIELDS).join(', ')}, as in: gabion-browser '{"action":"open","url":"http://localhost:3000"}'`
/** A page must not steer a terminal, or disguise its text. */
const UNSAFE = /[^\P{Cc}\n\t]|\p{Bidi_Control}/gu

function parse(words) {
  let request
  try {
    request = JSON.parse(words[0])
  } catch {
    throw new Error(USAGE)
  }
  if (words.length > 1 || typeof request?.action !== 'string' || !Object.hasOwn(FIELDS, request.action))
    throw new Error(USAGE)
  for (const [name, type] of Object.entries(FIELDS[request.action])) {
    const wanted = type.replace('?', '')
    const isLeftOut = wanted !== type && (request[name] ?? null) === null
    if (!isLeftOut && typeof request[name] !== wanted)
      throw new Error(`${request.action} needs "${name}" as a ${wanted}`)
  }
  return request
}

function finish(stream, text, code) {
  const escaped = text.replace(UNSAFE, (character) => `\\u{${character.codePointAt(0).toString(16)}}`)
  stream.write(escaped, () => process.exit(code))
}

try {
  const request = parse(process.argv.slice(2))
  await ensure(chromium)
  const text = await actions[request.action](request)
  finish(process.stdout, request.action === 'screenshot' ? text : `${text}\n`, 0)
} catch (error) {
  finish(process.stderr, `gabion-browser: ${error.message}\n`, 1)
}
