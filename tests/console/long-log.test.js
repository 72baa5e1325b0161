// The work is bounded, so the assertions are on sizes and not on times.

import assert from 'node:assert/strict'
import { after, test } from 'node:test'
import { LONG_LOG_EVENTS, writeLongLog } from './long-log.js'
import { World, launchBrowser, lists, press, shows } from './world.js'

const browser = await launchBrowser()
after(() => browser.close())

test('a log of a million events is browsed and searched in small pieces', async (t) => {
  const world = await World.start(t)
  writeLongLog(world.logPath('1', 'long'))
  const page = await world.open(browser)
  const sizes = []
  page.on('response', (reply) => reply.url().includes('/api/') && sizes.push(Number(reply.headers()['content-length'])))
  const isSmall = async () => assert.ok((await page.locator('#timeline *').count()) < 500)
  await page.getByRole('button', { name: 'Output' }).click()
  await shows(page.locator('#tally'), /^1,000,000 events$/)
  await shows(page.locator('.event').last(), new RegExp(`line ${LONG_LOG_EVENTS - 1}`))
  await isSmall()

  await press(page, '1', 'Home')
  await shows(page.locator('.event').first(), /make all/)
  await page.locator('#events').evaluate((list) => list.scrollTo(0, list.scrollHeight / 2))
  await shows(page.locator('#events'), /line (499|500)\d\d\d/)
  await press(page, 'End', 'ArrowUp', 'ArrowUp')
  await shows(page.locator('[aria-selected=true].event'), /out\/unit-199999\.o/)
  await isSmall()

  await press(page, 't')
  await shows(page.locator('#tally'), /^200,000 programs$/)
  await isSmall()
  await page.locator('#search').fill('unit-123456.c')
  await lists(page, ['make all', 'cc -c src/unit-123400.c', 'cc -c src/unit-123456.c'])
  await press(page, 'Enter', '2')
  await shows(page.locator('#blocked-note'), /1,500 more attempts/)
  assert.equal(await page.locator('#hosts li').count(), 500)
  assert.ok(sizes.length > 5 && Math.max(...sizes) < 128 << 10, `the largest reply had ${Math.max(...sizes)} bytes`)
})
