// A connection to one tab, over the DevTools protocol.

import { EventEmitter, once } from 'node:events'
import fs from 'node:fs'
import { setTimeout as sleep } from 'node:timers/promises'

import { askChromium } from './chromium.mjs'

const TIMEOUT_SECONDS = 30
/** How long a click or a key gets to begin a navigation. */
const REACTION_MS = 300
const PAGE_SCRIPT = fs.readFileSync(`${import.meta.dirname}/page.js`, 'utf8')

/** The one that was opened or brought to the front last comes first. */
export async function listTabs() {
  return JSON.parse(await askChromium('/json/list')).filter((target) => target.type === 'page')
}

export const newTab = async () => JSON.parse(await askChromium('/json/new?about:blank', 'PUT'))

export class Tab extends EventEmitter {
  /** What happened beside the action, for the reader. */
  notes = []
  /** The HTTP status of the last page that was loaded, or why it could not be. */
  loaded = {}
  wasClosed = false
  #ending
  #socket
  #lastId = 0
  #isLoading = false
  #requests = new Map()

  constructor({ id, webSocketDebuggerUrl }) {
    super()
    this.id = id
    this.#socket = new WebSocket(webSocketDebuggerUrl)
    this.#socket.onmessage = ({ data }) => {
      const message = JSON.parse(data)
      this.emit(message.method ?? `reply ${message.id}`, message.params ?? message)
    }
    this.#socket.onclose = () => {
      this.wasClosed = true
      this.#end('the tab was closed')
    }
    this.on('Inspector.targetCrashed', () =>
      this.#end('the tab crashed, and may need more --memory; open a page again'),
    )
    this.on('Page.javascriptDialogOpening', ({ type, message, defaultPrompt }) => {
      this.notes.push(`Accepted a dialog (${type}): ${message.slice(0, 500)}`)
      this.send('Page.handleJavaScriptDialog', { accept: true, promptText: defaultPrompt }).catch(() => {})
    })
    this.on('Page.downloadWillBegin', ({ suggestedFilename }) =>
      this.notes.push(`Downloading ${suggestedFilename} to ~/Downloads`),
    )
    this.#followLoading()
  }

  #end(reason) {
    this.#ending = reason
    const replies = this.eventNames().filter((name) => name.startsWith('reply '))
    replies.forEach((name) => this.emit(name, { error: { message: reason } }))
  }

  /** The main frame has the id of its tab. */
  #followLoading() {
    const ofMainFrame = (event, listener) =>
      this.on(event, (details) => details.frameId === this.id && listener(details))
    ofMainFrame('Page.frameStartedLoading', () => (this.#isLoading = true))
    ofMainFrame('Page.frameStoppedLoading', () => (this.#isLoading = false))
    ofMainFrame('Network.requestWillBeSent', ({ type, requestId, request }) => {
      if (type === 'Document') this.#requests.set(requestId, request.url)
    })
    ofMainFrame('Network.responseReceived', ({ type, response }) => {
      if (type === 'Document') this.loaded = { status: response.status }
    })
    this.on('Network.loadingFailed', ({ requestId, errorText, canceled }) => {
      if (this.#requests.has(requestId) && !canceled)
        this.loaded = { error: errorText, url: this.#requests.get(requestId) }
    })
  }

  async connect(seconds) {
    await once(this.#socket, 'open', { signal: AbortSignal.timeout(TIMEOUT_SECONDS * 1000) })
    await Promise.all(['Inspector', 'Page', 'Network'].map((domain) => this.send(`${domain}.enable`, {}, seconds)))
    return this
  }

  async send(method, params = {}, seconds = TIMEOUT_SECONDS) {
    const id = ++this.#lastId
    if (this.#ending) throw new Error(this.#ending)
    this.#socket.send(JSON.stringify({ id, method, params }))
    const [{ result, error }] = await once(this, `reply ${id}`, { signal: AbortSignal.timeout(seconds * 1000) }).catch(
      () => {
        throw new Error(`the page did not answer in ${seconds} s; open a page again, which replaces a tab that hangs`)
      },
    )
    if (error) throw new Error(error.message)
    return result
  }

  /** Calls a function of `page.js`, in a world that the page's own scripts cannot change. */
  async call(name, ...values) {
    const world = await this.send('Page.createIsolatedWorld', { frameId: this.id, worldName: 'gabion' })
    const { result, exceptionDetails } = await this.send('Runtime.evaluate', {
      expression: `{${PAGE_SCRIPT}\n${name}(...${JSON.stringify(values)})}`,
      contextId: world.executionContextId,
      awaitPromise: true,
      returnByValue: true,
    })
    if (exceptionDetails) throw new Error(exceptionDetails.exception.description.split('\n')[0].replace(/^Error: /, ''))
    return result.value
  }

  /** Waits for any page that has begun to load. */
  async settle() {
    const deadline = performance.now() + TIMEOUT_SECONDS * 1000
    await sleep(REACTION_MS)
    while (this.#isLoading && !this.#ending) {
      if (performance.now() > deadline) {
        this.notes.push(`Loading was stopped after ${TIMEOUT_SECONDS} s`)
        return void (await this.send('Page.stopLoading'))
      }
      await sleep(25)
    }
  }
}
