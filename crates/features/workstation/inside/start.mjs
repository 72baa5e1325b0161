// Starts whichever services are not running, with the door on the port that its argument gives.

import { chromium } from './chromium.mjs'
import { editor } from './editor.mjs'
import { jupyter } from './jupyter.mjs'
import { ensure } from './service.mjs'

const port = process.argv[2]
const door = {
  name: 'door',
  address: { host: '127.0.0.1', port: Number(port) },
  prepare: () => [process.execPath, `${import.meta.dirname}/door.mjs`, port],
}

try {
  await Promise.all([door, chromium, jupyter, editor].map(ensure))
} catch (error) {
  console.error(error.message)
  process.exit(1)
}
