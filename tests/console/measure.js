// Times the console on a log of a million events, beside grep on the same file. Medians of 5, each with a new console.

import { LONG_LOG_EVENTS, writeLongLog } from './long-log.js'
import { World, launchBrowser, press } from './world.js'

const [browser, times] = [await launchBrowser(), {}]
const note = (what, milliseconds) => (times[what] ??= []).push(milliseconds)

async function time(what, work) {
  const began = performance.now()
  const result = await work()
  note(what, performance.now() - began)
  return result
}

for (let round = 0; round < 5; round++) {
  const world = await World.start()
  const log = world.logPath('1', 'long')
  writeLongLog(log)
  await time('grep', () => world.host(`grep -ci unit-123456.c ${log}`))
  const page = await world.open(browser)
  const until = (selector, text) =>
    page.waitForFunction(([where, what]) => document.querySelector(where).textContent.includes(what), [selector, text])
  await page.getByRole('button', { name: 'Output' }).click()
  await time('from the open page to the last event', () => until('#events', `line ${LONG_LOG_EVENTS - 1}`))
  await time('jump to the start', () => press(page, '1', 'Home').then(() => until('#events', 'make all')))
  await time('process tree', () => press(page, 't').then(() => until('#tally', '200,000 programs')))
  await time('search', () => page.fill('#search', 'unit-123456.c').then(() => until('#events', 'unit-123456.c')))
  await world.end()
}
await browser.close()
for (const [what, all] of Object.entries(times)) console.log(`${what}: ${all.sort((a, b) => a - b)[2].toFixed(0)} ms`)
