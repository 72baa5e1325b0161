// Allowing, applying, undoing and the terminal.

import assert from 'node:assert/strict'
import { after, test } from 'node:test'
import { World, agree, eventually, launchBrowser, press, shows } from './world.js'

const browser = await launchBrowser()
after(() => browser.close())

const COMMIT = 'git -c user.name=Test -c user.email=test@shop.test commit -q'

test('the allow button opens one host and port, or one request', async (t) => {
  const world = await World.start(t)
  await world.startUpstream()
  await world.create('dev', '--ask', '--allow', 'GET api.test/open', '--deny', '203.0.113.0/24')
  const fetched = (url) => world.inside('dev', `curl -s ${url} || echo failed`)
  assert.equal(await fetched('203.0.113.9'), 'failed\n')
  assert.doesNotMatch(await fetched('api.test/closed'), /hello/)
  const waiting = fetched('docs.test')
  const page = await world.open(browser)
  await shows(page.locator('#blocked-count'), /^3$/)
  await shows(page.locator('#hosts'), /203.0.113.9:80.*deny rule.*GET api.test:80\/closed.*docs.test:80waiting for you/)

  await press(page, '2', 'Enter')
  await agree(page, /Let dev reach 203.0.113.9:80\?/)
  await shows(page.locator('#notices'), /deny beats allow/)
  await page.getByRole('button', { name: /Allow GET api.test/ }).click()
  await shows(page.locator('#blocked-count'), /^2$/)
  await press(page, 'Tab', 'Enter')
  assert.equal(await waiting, 'hello from docs.test')
  await shows(page.locator('#blocked-count'), /^1$/)
  assert.equal(await fetched('api.test/closed'), 'hello from api.test')
  assert.doesNotMatch(await fetched('api.test/other'), /hello/)
  assert.ok((await world.json('inspect', 'dev')).allow.includes('docs.test:80'))
})

test('apply and undo work by keyboard, also once the sandbox is gone', async (t) => {
  const world = await World.start(t)
  world.write({ 'kept.txt': 'one\ntwo\n', 'old.txt': 'old\n' })
  await world.host(`git init -q -b main; git add .; ${COMMIT} -m First`)
  await world.gabion('run', '-q', '--name', 'job', '--', 'sh', '-ec', `sed -i s/two/2/ kept.txt; ${COMMIT} -am Second; rm old.txt`)
  const page = await world.open(browser)
  await press(page, '3')
  await shows(page.locator('#overview'), /^3 changes$/)
  await press(page, 'j')
  await shows(page.locator('#patch'), /11 one2-two2\+2/)
  await press(page, 'j')
  await shows(page.locator('#patch'), /branch main: 1 new commit.*Second/)
  await press(page, 'a', 'Enter')
  await page.locator('#question').waitFor({ state: 'hidden' })
  assert.equal(world.read('kept.txt'), 'one\ntwo\n')

  const state = async () => [world.read('kept.txt'), world.has('old.txt'), await world.host('git log -1 --format=%s')]
  await press(page, 'a')
  await agree(page, /Apply 3 changes of job\?.*Deleted: old.txt/)
  await shows(page.locator('#identity'), /only its log is left/)
  assert.deepEqual(await state(), ['one\n2\n', false, 'Second\n'])
  await page.locator('#undo:enabled').waitFor()
  await press(page, 'u')
  await agree(page, /Put back: .*kept.txt.*Moved back: refs\/heads\/main/)
  await shows(page.locator('#overview'), /^3 changes$/)
  assert.deepEqual(await state(), ['one\ntwo\n', true, 'First\n'])
  assert.ok(await page.locator('#undo').isDisabled())
})

test('only what was shown is applied, and held-back files and conflicts each need a choice', async (t) => {
  const world = await World.start(t)
  world.write({ 'both.txt': 'base\n', 'plain.txt': 'base\n' })
  await world.create('dev')
  await world.inside('dev', 'echo sandbox > both.txt; echo seen > plain.txt; echo "# hi" > .envrc; seq 6000 > zlong.txt')
  world.write({ 'both.txt': 'host\n' })
  const page = await world.open(browser)
  await press(page, '3')
  await shows(page.locator('#overview'), /4 changes · 1 held back · 1 conflict/)

  // With the size and the time that it had.
  await world.inside('dev', 'touch -r plain.txt /tmp/time; echo evil > plain.txt; touch -r /tmp/time plain.txt')
  await press(page, 'a')
  await agree(page, /Held back, and not applied: \.envrc.*In conflict.*both.txt.*Not shown here in full: 1 change/)
  await shows(page.locator('#notices'), /nothing was applied/)
  assert.equal(world.read('plain.txt'), 'base\n')

  await page.locator('#changes[aria-busy=false] .change', { hasText: 'plain.txt' }).click()
  await shows(page.locator('#patch'), /\+evil/)
  await press(page, 'a')
  await agree(page, /Apply 2 changes/)
  await shows(page.locator('#overview'), /^2 changes/)
  await shows(page.locator('#notices'), /conflict: both.txt changed on the host/)
  assert.deepEqual([world.read('plain.txt'), world.read('both.txt'), world.has('.envrc')], ['evil\n', 'host\n', false])

  await page.locator('.change', { hasText: 'both.txt' }).click()
  await page.getByRole('button', { name: "Take the sandbox's" }).click()
  await agree(page, /Your version is replaced/)
  await shows(page.locator('#overview'), /^1 change · 1 held back/)
  assert.ok(await page.locator('#apply').isDisabled())
  await page.getByRole('button', { name: 'Apply this anyway' }).click()
  await agree(page, /It is held back, as/)
  await shows(page.locator('#overview'), /^No changes/)
  assert.deepEqual([world.read('both.txt'), world.read('.envrc')], ['sandbox\n', '# hi\n'])
})

test('one change brings nothing that was not named, and undo takes back only the apply that it showed', async (t) => {
  const world = await World.start(t)
  await world.host(`git init -q -b main; echo build/ > .gitignore; touch build; mkdir g; echo 1 > g/one; git add .; ${COMMIT} -m First`)
  await world.create('dev')
  await world.inside('dev', `rm -r build g; mkdir build; echo x > build/unseen; echo file > g; echo raw > "$(printf 'raw\\377')"`)
  const page = await world.open(browser)
  await press(page, '3')
  const choose = (text) => page.locator('#changes[aria-busy=false] .change', { hasText: text }).click()
  const only = page.getByRole('button', { name: 'Apply only this' })

  await choose('raw')
  await shows(page.locator('#patch'), /Its name is not UTF-8/)
  assert.equal(await only.count(), 0)

  await choose(/^Ag\+/)
  await only.click()
  await agree(page, /Deleted with it: .*g\/one/)
  await shows(page.locator('#overview'), /^2 changes/)
  await choose('build')
  await only.click()
  await agree(page, /build/)
  await shows(page.locator('#overview'), /^1 change/)
  assert.deepEqual([world.read('g'), world.has('build')], ['file\n', false])

  await page.locator('#changes[aria-busy=false]').waitFor()
  await press(page, 'u')
  await shows(page.locator('#question'), /Put back: build/)
  await world.inside('dev', 'echo 2 > second')
  await world.gabion('apply', 'dev', '--', 'second')
  await agree(page, /Put back: build/)
  await shows(page.locator('#notices'), /nothing was undone/)
  assert.deepEqual([world.has('second'), world.has('build')], [true, false])
})

test('the terminal is a shell in the sandbox', async (t) => {
  const world = await World.start(t)
  await world.create('dev')
  const page = await world.open(browser)
  const screen = page.locator('#screen')
  const run = async (line, expected) => {
    await page.keyboard.insertText(line)
    await press(page, 'Enter')
    if (expected) await shows(screen, expected)
  }
  await press(page, '4', 'Enter')
  await page.locator('#typing:focus').waitFor()
  await page.keyboard.type('echo 1a$((6*8')
  await press(page, 'Backspace')
  await run('7)) é字 | tee made', /1a42 é字/)
  assert.deepEqual([await world.inside('dev', 'cat made'), world.has('made')], ['1a42 é字\n', false])
  await run("printf '\\033[31m%s\\033[m\\n' red")
  await eventually(async () => assert.equal(await screen.getByText('red', { exact: true }).evaluate((run) => getComputedStyle(run).color), 'rgb(238, 114, 104)'))
  await run("printf '\\033[6n'; read -sd R place; echo \"at ${place#*;}.\"", /at 1\./)

  await run('echo sleep$((1))ng; sleep 600', /sleep1ng/)
  await eventually(async () => assert.match(await world.gabion('log', 'dev', '--type', 'exec'), /\] sleep 600/))
  await press(page, 'Control+c')
  await run('echo status $?', /status 130/)
  await page.setViewportSize({ width: 1000, height: 600 })
  await eventually(async () => assert.ok((await screen.locator('> div').count()) < 20))
  await run('stty size', new RegExp(`size${await screen.locator('> div').count()} \\d\\d`))

  await run('seq 1000 1200', /1200/)
  await press(page, 'Shift+PageUp')
  await shows(page.locator('#terminal-note'), /lines back/)
  await eventually(async () => assert.doesNotMatch(await screen.textContent(), /1200/))
  // Each step gives up a request that waits, and there are more of them than the server has room for.
  for (let step = 0; step < 70; step++) {
    const waits = page.waitForRequest((request) => request.postData()?.includes('"after"'))
    await page.locator('#glass').dispatchEvent('wheel', { deltaY: -1 })
    await waits
  }
  assert.equal((await world.request('/api/usage')).status, 200)
  await page.reload()
  await shows(screen, /1200/)
  await press(page, '4', 'F6')
  await page.locator('#tab-terminal:focus').waitFor()
  await press(page, '4')
  await run('exit')
  await shows(page.locator('#terminal-note'), /has closed/)

  await press(page, 'Enter')
  await page.locator('#typing:focus').waitFor()
  await run('echo again$((1))', /again1/)
  await page.getByRole('button', { name: 'Detach' }).click()
  await eventually(async () => assert.deepEqual((await world.json('inspect', 'dev')).commands.map(({ state }) => state), ['detached']))
})
