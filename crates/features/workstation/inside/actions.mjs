// What `gabion-browser` can do. Each action returns the text to print.

import os from 'node:os'

import { askChromium } from './chromium.mjs'
import { listTabs, newTab, Tab } from './tab.mjs'

/** `open` replaces a tab that is silent for this long. */
const HUNG_SECONDS = 5
const ENTER = { key: 'Enter', code: 'Enter', windowsVirtualKeyCode: 13, text: '\r' }
const DELETE = { key: 'Delete', code: 'Delete', windowsVirtualKeyCode: 46 }

const currentTab = async () => new Tab((await listTabs())[0] ?? (await newTab()))

function loadFailure({ url, error }) {
  const { hostname, port, protocol } = new URL(url)
  const destination = port ? `${hostname}:${port}` : hostname
  let advice = ''
  if (protocol !== 'file:' && /ACCESS_DENIED/.test(error)) {
    advice = `; the sandbox's network policy blocks it. Its user can allow it: gabion allow ${os.hostname()} ${destination}`
  } else if (/CONNECTION_REFUSED/.test(error)) {
    advice = `; nothing listens at ${destination}`
  }
  return new Error(`cannot open ${url}: ${error}${advice}`)
}

async function heading(tab) {
  if (tab.loaded.error) throw loadFailure(tab.loaded)
  const { entries, currentIndex } = await tab.send('Page.getNavigationHistory')
  const { title, url } = entries[currentIndex]
  const status = tab.loaded.status >= 400 ? [`Status: ${tab.loaded.status}`] : []
  return [`Title: ${title.slice(0, 500)}`, `Address: ${url.slice(0, 2000)}`, ...status, ...tab.notes].join('\n')
}

/** Does something to the current tab, and describes the tab that is current afterwards. */
async function act(work) {
  const tab = await (await currentTab()).connect()
  await work(tab).catch((error) => {
    if (!tab.wasClosed) throw error
  })
  await tab.settle()
  const next = (await listTabs())[0] ?? (await newTab())
  if (next.id === tab.id) return heading(tab)
  const other = await new Tab(next).connect()
  other.notes.push(...tab.notes, 'Another tab is now the current one')
  await other.settle()
  await other.call('whenLoaded')
  return heading(other)
}

async function press(tab, key) {
  for (const type of ['keyDown', 'keyUp']) await tab.send('Input.dispatchKeyEvent', { type, ...key })
}

function addressOf(url) {
  const isLocal = /^(localhost|127\.0\.0\.1|\[::1\])([:/]|$)/.test(url)
  const hasScheme = /^[a-z][a-z0-9+.-]*:(?!\d+([/?#]|$))/i.test(url)
  const whole = hasScheme ? url : `${url.startsWith('/') ? 'file' : isLocal ? 'http' : 'https'}://${url}`
  if (!URL.canParse(whole))
    throw new Error(`${JSON.stringify(url)} is not an address; write one like http://localhost:3000/`)
  return whole
}

export async function open({ url }) {
  const address = addressOf(url)
  const current = await currentTab()
  const tab = await current.connect(HUNG_SECONDS).catch(async () => {
    const fresh = await newTab()
    await askChromium(`/json/close/${current.id}`)
    return new Tab(fresh).connect()
  })
  const { errorText, isDownload } = await tab.send('Page.navigate', { url: address }).catch(async (error) => {
    await tab.send('Page.stopLoading', {}, HUNG_SECONDS).catch(() => {})
    throw new Error(`cannot open ${address}: ${error.message}`)
  })
  await tab.settle()
  if (errorText && !isDownload && !tab.loaded.error) throw loadFailure({ url: address, error: errorText })
  return heading(tab)
}

export function click({ selector }) {
  return act(async (tab) => {
    const point = await tab.call('aim', selector)
    await tab.send('Input.dispatchMouseEvent', { type: 'mouseMoved', ...point })
    for (const type of ['mousePressed', 'mouseReleased']) {
      await tab.send('Input.dispatchMouseEvent', { type, ...point, button: 'left', clickCount: 1 })
    }
  })
}

export function type({ selector, text, submit }) {
  return act(async (tab) => {
    if (await tab.call('focusField', selector, text))
      await (text ? tab.send('Input.insertText', { text }) : press(tab, DELETE))
    if (submit) await press(tab, ENTER)
  })
}

export async function read({ selector }) {
  const tab = await (await currentTab()).connect()
  const content = await tab.call('read', selector || null)
  return `${await heading(tab)}\n\n${content}`
}

export async function screenshot() {
  const tab = await (await currentTab()).connect()
  return (await tab.send('Page.captureScreenshot', { format: 'png' })).data
}
