// Counts the calls of each method that the SDK's type declarations make public.

import { readFileSync } from 'node:fs'

const CLASSES = 'Sandbox SandboxApi Commands CommandHandle CommandInputHandle Pty Filesystem WatchHandle Git TemplateBase Volume Secret'
const declared = new Set()
const called = new Set()

for (const name of ['e2b', '@e2b/code-interpreter']) {
  const types = readFileSync(new URL(`node_modules/${name}/dist/index.d.ts`, import.meta.url), 'utf8')
  for (const [, owner, body] of types.matchAll(/^declare class (\w+)[^\n]*\{\n(.*?)^\}/gms)) {
    for (const [, isStatic, method] of CLASSES.split(' ').includes(owner) ? body.matchAll(/^ {2}(static )?(\w+)[(<]/gm) : []) {
      if (method !== 'constructor') declared.add(`${owner}.${isStatic ? 'static.' : ''}${method}`)
    }
  }
}

function wrap(holder, prefix) {
  for (const method of Object.getOwnPropertyNames(holder)) {
    const { value } = Object.getOwnPropertyDescriptor(holder, method)
    if (!declared.has(prefix + method) || value.isCounted) continue
    holder[method] = function (...values) {
      called.add(prefix + method)
      return value.apply(this, values)
    }
    holder[method].isCounted = true
  }
}

/** Takes a class or an instance, since most of the classes are not exported. Returns it. */
export function counted(thing) {
  for (let owner = typeof thing === 'function' ? thing : thing.constructor; owner.name; owner = Object.getPrototypeOf(owner)) {
    const name = owner.name.replace(/\$\d+$/, '')
    wrap(owner, `${name}.static.`)
    wrap(owner.prototype, `${name}.`)
  }
  return thing
}

export function uncalled() {
  return [...declared].filter((method) => !called.has(method))
}

export function undocumented(manual) {
  const plain = (name) => name.replaceAll('_', '').toLowerCase()
  const words = new Set(readFileSync(manual, 'utf8').match(/\w+/g).map(plain))
  return [...declared].filter((method) => !words.has(plain(method.split('.').at(-1))))
}
