// Makes the manual's picture, of real sandboxes at work.

import { setTimeout as sleep } from 'node:timers/promises'
import { World, launchBrowser, shows } from './world.js'

const CART = `def total(items, discount=0):
    """The price of a cart, in cents."""
    cents = sum(price * count for price, count in items)
    return cents - discount
`
const FIX = `grep -rn discount src
curl -s docs.shop.test/pricing
sed -i 's/cents - discount/max(cents - discount, 0)/' src/cart.py
python3 -B -m unittest discover -s src
git commit -qam 'Never charge less than nothing'
curl -s -d @src/cart.py https://paste.test/new
rm notes.txt
echo 'make test' > .git/hooks/pre-commit
`
const TEST = 'import unittest, cart\n\nclass Cart(unittest.TestCase):\n    def test_free(self):\n        self.assertEqual(cart.total([], 5), 0)\n'
const LOAD = 'import random, time\nheld = b"x" * (300 << 20)\nwhile True:\n    sum(range(random.randrange(9 ** 7)))\n    time.sleep(0.2)\n'

const [browser, world] = [await launchBrowser(), await World.start()]
try {
  world.write({ 'src/cart.py': CART, 'src/test_cart.py': TEST, 'notes.txt': 'to do\n', 'fix-cart.sh': FIX, 'serve.py': LOAD })
  await world.host(`git init -q -b main; git config maintenance.auto false; git config user.name Ada; git config user.email ada@shop.test
    git add .; git commit -qm 'Add the cart'`)
  await world.startUpstream()
  await world.gabion('run', '-q', '--name', 'calm-heron', '--', 'ls')
  await world.gabion('run', '-q', '--name', 'keen-lynx', '--', 'touch', 'CHANGES.md')
  await world.create('docs')
  await world.create('brisk-otter', '--allow', 'docs.shop.test', '--memory', '4g', '--disk', '20g', '--pids', '512', '--cpus', '2')
  await world.gabion('exec', '--detach', 'brisk-otter', '--', 'python3', 'serve.py')
  await world.gabion('exec', '-q', 'brisk-otter', '--', 'sh', 'fix-cart.sh')

  const page = await world.open(browser, { colorScheme: 'dark', viewport: { width: 1360, height: 827 }, deviceScaleFactor: 1.25 })
  await shows(page.locator('#events'), /held back/)
  // For the graphs.
  await sleep(40_000)
  await page.locator('.event', { hasText: 'paste.test:443' }).click()
  await page.screenshot({ path: process.argv[2] })
} finally {
  await world.end()
  await browser.close()
}
