// Calls to the console's server.

const given = new URLSearchParams(location.hash.slice(1)).get('token')
if (given) {
  // Kept for a reload, but not where a shared screen would show it.
  sessionStorage.setItem('token', given)
  history.replaceState(null, '', '/')
}
// Pasting the whole URL over this page's changes only the fragment.
addEventListener('hashchange', () => location.reload())

export class Failure extends Error {
  /** @param {{message: string, fix?: string | null}} error */
  constructor({ message, fix }) {
    super(message)
    this.fix = fix
  }
}

/** @param {string} name @param {object} [request] @param {AbortSignal} [signal] @returns {Promise<any>} */
export async function call(name, request = {}, signal) {
  const headers = { authorization: `Bearer ${sessionStorage.getItem('token')}`, 'content-type': 'application/json' }
  let reply, body
  try {
    reply = await fetch(`/api/${name}`, { method: 'POST', headers, body: JSON.stringify(request), signal })
    body = await reply.json()
  } catch {
    signal?.throwIfAborted()
    throw new Failure({ message: 'the console does not answer', fix: 'run `gabion console`, and open its new URL' })
  }
  signal?.throwIfAborted()
  if (!reply.ok) throw new Failure(body)
  return body
}

const PAUSE_AFTER_FAILURE = 2000

/** Does something again and again while the page is in view, one turn at a time. */
export class Poll {
  #stopper = new AbortController()
  #isDue = false
  #wake = () => {}

  /**
   * @param {(signal: AbortSignal) => Promise<number>} turn Returns the milliseconds until the next.
   * @param {(error: unknown) => void} onFailure
   */
  constructor(turn, onFailure) {
    const { signal } = this.#stopper
    document.addEventListener('visibilitychange', () => this.now(), { signal })
    const loop = async () => {
      while (!signal.aborted) {
        this.#isDue = false
        const pause = document.hidden ? Infinity : await turn(signal).catch((error) => {
          if (!signal.aborted) onFailure(error)
          return PAUSE_AFTER_FAILURE
        })
        if (!this.#isDue) await this.#rest(pause)
      }
    }
    queueMicrotask(loop)
  }

  /** @param {number} pause @returns {Promise<void>} */
  #rest(pause) {
    return new Promise((resolve) => {
      this.#wake = resolve
      if (pause < Infinity) setTimeout(resolve, pause)
    })
  }

  now() {
    this.#isDue = true
    this.#wake()
  }

  stop() {
    this.#stopper.abort()
    this.now()
  }
}
