import assert from 'node:assert/strict'
import { randomBytes } from 'node:crypto'
import { mkdtempSync, writeFileSync } from 'node:fs'
import { afterEach, test } from 'node:test'

import { Sandbox as Interpreter } from '@e2b/code-interpreter'
import * as e2b from 'e2b'

import { counted, uncalled, undocumented } from './methods.js'

const { Sandbox, Secret, Template, Volume } = e2b
const UPSTREAM = 'localhost:8099'
const fresh = () => `n${randomBytes(6).toString('hex')}`
const out = async (sandbox, command, options) => (await sandbox.commands.run(command, options)).stdout.trim()
;[Sandbox, Interpreter, Secret, Volume, e2b.TemplateBase, e2b.Git, e2b.CommandInputHandle].forEach(counted)

async function create(...options) {
  const sandbox = await Sandbox.create(...options)
  ;[sandbox.commands, sandbox.pty, sandbox.files].forEach(counted)
  return sandbox
}

async function everything(paginator) {
  const items = []
  while (paginator.hasNext) items.push(...(await paginator.nextItems()))
  return items
}

async function eventually(condition) {
  for (const deadline = Date.now() + 60_000; !(await condition()); await new Promise((done) => setTimeout(done, 20))) {
    assert.ok(Date.now() < deadline, 'it never came true')
  }
}

afterEach(async () => {
  for (const { sandboxId } of await everything(Sandbox.list())) await Sandbox.kill(sandboxId)
})

test('a sandbox lives, pauses, is saved and ends', async () => {
  const sandbox = await create({ metadata: { 'a b': '&=' }, envs: { KEPT: 'yes' }, timeoutMs: 100_000 })
  const id = sandbox.sandboxId
  await create()
  const found = await everything(Sandbox.list({ query: { metadata: { 'a b': '&=' }, state: ['running', 'paused'] }, limit: 1 }))
  assert.deepEqual(found.map((info) => info.sandboxId), [id])
  await sandbox.setTimeout(1_000_000)
  assert.ok((await sandbox.getInfo()).endAt - Date.now() > 900_000)
  assert.equal((await Sandbox.getFullInfo(id)).sandboxId, id)
  assert.ok((await sandbox.getMetrics())[0].memTotal > 0)
  await sandbox.files.write('file', 'saved')
  assert.deepEqual([await sandbox.betaPause(), await sandbox.pause(), await Sandbox.betaPause(id)], [true, false, false])
  assert.equal(await sandbox.isRunning(), false)
  await sandbox.connect()
  const { snapshotId } = await sandbox.createSnapshot()
  assert.equal((await everything(sandbox.listSnapshots()))[0].snapshotId, snapshotId)
  for (const copy of [await Sandbox.connect(id), await create(snapshotId), ...(await sandbox.fork()), ...(await Sandbox.fork(id))]) {
    assert.equal(await out(copy, 'cat file; echo " $KEPT"'), 'saved yes')
  }
  assert.ok(await Sandbox.deleteSnapshot(snapshotId))
  assert.equal(await sandbox.getMcpToken().catch((error) => error.name), 'FileNotFoundError')
  assert.match(sandbox.getMcpUrl(), /^https:\/\/50005-/)
  const sleeper = await sandbox.commands.run('sleep 1000', { background: true })
  await sandbox.kill()
  await assert.rejects(sleeper.wait(), /was not found/)
  await assert.rejects(sandbox.commands.run('true'), /was not found/)
  await assert.rejects(Sandbox.connect(id), e2b.NotFoundError)
})

test('commands take input, end, and outlast their client', async () => {
  const sandbox = await create()
  const { commands } = sandbox
  await assert.rejects(commands.run('whoami >&2; exit 3', { user: 'root' }), { exitCode: 3, stderr: 'root\n' })
  await assert.rejects(commands.run('sleep 1000', { timeoutMs: 300 }), e2b.TimeoutError)
  await assert.rejects(commands.run('true', { cwd: '/nowhere' }), e2b.InvalidArgumentError)
  const background = async (command) => counted(await commands.run(command, { background: true, stdin: true }))
  const cat = await background('cat')
  await cat.disconnect()
  const again = await commands.connect(cat.pid)
  await commands.sendStdin(cat.pid, 'one ')
  await again.sendStdin('two ')
  const stream = counted(commands.streamInput(cat.pid))
  await stream.send('three')
  await stream.close()
  await again.closeStdin()
  assert.equal((await again.wait()).stdout, 'one two three')
  const sleeper = await background('sleep 1000')
  await commands.closeStdin(sleeper.pid)
  await eventually(async () => (await commands.list()).length === 1)
  assert.deepEqual([await sleeper.kill(), await commands.kill(sleeper.pid)], [true, false])
})

test('a terminal takes keys and sizes', async () => {
  const { pty } = await create()
  let screen = ''
  const onData = (bytes) => void (screen += Buffer.from(bytes))
  const shell = await pty.create({ cols: 80, rows: 24, onData() {} })
  const again = await pty.connect(shell.pid, { onData })
  await pty.resize(shell.pid, { cols: 132, rows: 40 })
  await pty.sendInput(shell.pid, Buffer.from('stty size'))
  const stream = counted(pty.streamInput(shell.pid))
  await stream.send(Buffer.from('; exit\n'))
  await stream.close()
  await again.wait()
  assert.match(screen, /40 132/)
  assert.equal(await pty.kill(shell.pid), false)
})

test('files are written, read, watched and signed for', async () => {
  const sandbox = await create()
  const { files } = sandbox
  const [noise, events] = [randomBytes(2_000_000), []]
  assert.ok(await files.makeDir('tree'))
  const watch = counted(await files.watchDir('tree', (event) => void events.push(`${event.type} ${event.name}`)))
  for (const options of [{}, { gzip: true }, { useOctetStream: true }]) {
    await files.write('tree/noise', new Blob([noise]), options)
    assert.ok(noise.equals(await files.read('tree/noise', { format: 'bytes' })))
  }
  await files.writeFiles([{ path: 'tree/a b/"é"', data: 'text' }, { path: 'tree/empty', data: '' }])
  assert.deepEqual([await files.read('tree/a b/"é"'), await files.read('tree/empty')], ['text', ''])
  await files.rename('tree/empty', 'tree/moved')
  await files.remove('tree/noise')
  assert.deepEqual((await files.list('tree')).map((entry) => `${entry.type} ${entry.name}`), ['dir a b', 'file moved'])
  assert.deepEqual([(await files.getInfo('tree/moved')).owner, await files.exists('tree/noise')], ['user', false])
  await eventually(() => events.includes('remove noise'))
  await watch.stop()
  await assert.rejects(files.read('missing'), e2b.FileNotFoundError)
  const form = new FormData()
  form.append('file', new Blob(['signed']), 'ignored')
  await fetch(await sandbox.uploadUrl('up'), { method: 'POST', body: form })
  assert.equal(await (await fetch(await sandbox.downloadUrl('up', { useSignatureExpiration: 100 }))).text(), 'signed')
})

test('git works from start to push', async () => {
  const sandbox = await create()
  const { git, files } = sandbox
  const [work, copy, origin] = ['work', 'copy', 'origin.git'].map((name) => `/home/user/${name}`)
  await git.configureUser('Test', 'test@example.test')
  await git.dangerouslyAuthenticate({ username: 'name', password: 'made-up', host: 'git.test' })
  await git.setConfig('pull.rebase', 'true')
  assert.equal(await git.getConfig('pull.rebase'), 'true')
  await git.init(origin, { bare: true, initialBranch: 'main' })
  await git.init(work, { initialBranch: 'main' })
  await git.remoteAdd(work, 'origin', origin)
  assert.equal(await git.remoteGet(work, 'origin'), origin)
  await files.write(`${work}/file`, 'one')
  await git.add(work)
  await git.commit(work, 'first')
  await git.push(work, { remote: 'origin', branch: 'main' })
  await git.clone(origin, { path: copy })
  await git.pull(copy)
  await git.createBranch(copy, 'idea')
  assert.equal((await git.branches(copy)).currentBranch, 'idea')
  await git.checkoutBranch(copy, 'main')
  await git.deleteBranch(copy, 'idea')
  for (const undo of [() => git.restore(copy, { paths: ['file'] }), () => git.reset(copy, { mode: 'hard' })]) {
    await files.write(`${copy}/file`, 'two')
    await undo()
    assert.ok((await git.status(copy)).isClean)
  }
})

test('ports are reached, and the network narrowed and given secrets', async () => {
  const name = fresh()
  await Secret.create(name, 'made-up-value-one')
  const sandbox = await create({ allowInternetAccess: false })
  assert.equal(await out(sandbox, `curl -s ${UPSTREAM} || echo refused`), 'refused')
  await sandbox.updateNetwork({ rules: { [UPSTREAM]: [{ transform: { headers: { 'X-Key': Secret.fill(name) } } }] } })
  await Secret.update(name, 'made-up-value-two')
  assert.doesNotMatch(await out(sandbox, `curl -sS ${UPSTREAM}`), /made-up/)
  assert.equal((await (await fetch(`http://${UPSTREAM}/last`)).json())['x-key'], 'made-up-value-two')
  assert.deepEqual([(await Secret.getInfo(name)).version, (await everything(Secret.list())).length], [2, 1])
  assert.deepEqual([await Secret.destroy(name), await Secret.exists(name)], [true, false])
  const tokens = { cloud: Secret.iamToken({ audience: 'cloud.test', tokenType: 'JWT-SVID' }) }
  await assert.rejects(create({ iam: { tokens } }), /does not support/)
  await sandbox.commands.run('echo hello > index.html; python -m http.server 3000', { background: true })
  await eventually(async () => (await (await fetch(`https://${sandbox.getHost(3000)}`)).text()) === 'hello\n')
})

test('a volume is shared with sandboxes', async () => {
  const { volumeId, name } = await Volume.create(fresh())
  const volume = await Volume.connect(volumeId)
  assert.deepEqual(await Volume.list(), [{ volumeId, name }])
  await volume.makeDir('/in')
  await volume.writeFile('/in/file', 'outside')
  assert.equal((await volume.updateMetadata('/in/file', { mode: 0o600 })).mode, 0o600)
  const sandbox = await create({ volumeMounts: { '/data': volume } })
  await out(sandbox, 'cp /data/in/file /data/copy')
  await volume.remove('/in')
  assert.deepEqual([await volume.readFile('/copy'), (await volume.list('/')).length, await volume.exists('/in')], ['outside', 1, false])
  await sandbox.kill()
  assert.ok(await Volume.destroy(volumeId))
})

test('templates are built and tagged', async () => {
  const [name, context] = [fresh(), mkdtempSync(`${process.env.HOME}/context-`)]
  writeFileSync(`${context}/file`, 'copied\n')
  const start = () => Template({ fileContextPath: context })
  const template = start()
    .fromBaseImage()
    .skipCache()
    .setEnvs({ WORD: 'set' })
    .copy('file', '/srv/app/')
    .copyItems([{ src: 'file', dest: '/srv/app/gone' }])
    .setWorkdir('/srv/app')
    .remove('gone')
    .makeDir('one')
    .rename('one', 'two')
    .makeSymlink('file', 'link')
    .runCmd('git init -q /tmp/origin')
    .gitClone('/tmp/origin', 'clone')
    .setUser('root')
    .setStartCmd('touch /started', e2b.waitForFile('/started'))
  assert.match((await Template.toJSON(template)) + Template.toDockerfile(template), /srv\/app/)
  const { templateId } = await Template.build(template, name)
  assert.equal(await out(await create(name), 'echo $WORD * /started; cat link; whoami'), 'set clone file link two /started\ncopied\nroot')
  const second = await Template.buildInBackground(start().fromTemplate(name).setReadyCmd('true'), `${name}:next`)
  await eventually(async () => (await Template.getBuildStatus(second)).status === 'ready')
  await Template.assignTags(`${name}:next`, 'stable')
  await Template.removeTags(name, 'next')
  assert.deepEqual((await Template.getTags(templateId)).map(({ tag }) => tag), ['default', 'stable'])
  assert.deepEqual([await Template.exists(name), await Template.aliasExists(fresh())], [true, false])

  const images = ['Debian', 'Ubuntu', 'Fedora', 'Alpine', 'Arch', 'Python', 'Node', 'Bun'].map((kind) => start()[`from${kind}Image`]())
  for (const [refused, words] of [
    ...images.map((image) => [image, /--pull-from/]),
    [start().fromDockerfile('FROM localhost:1/debian\nRUN exit 7'), /exited 7/],
    [start().fromImage('localhost:1/debian').aptInstall('nothing-of-that-name'), /was blocked/],
    [start().fromBaseImage().pipInstall('nothing-of-that-name'), /was blocked/],
    [start().fromBaseImage().npmInstall('nothing-of-that-name'), /was blocked/],
    [start().fromBaseImage().bunInstall('nothing-of-that-name'), /step 1 failed/],
    [start().fromTemplate('mcp-gateway').addMcpServer('exa'), /was not found/],
    [start().fromTemplate('devcontainer').betaDevContainerPrebuild('/x').betaSetDevContainerStart('/x'), /was not found/],
    [start().fromAWSRegistry('registry.test/x', { accessKeyId: 'a', secretAccessKey: 'made-up', region: 'r' }), /does not support/],
    [start().fromGCPRegistry('registry.test/x', { serviceAccountJSON: { made: 'up' } }), /does not support/],
  ]) {
    await assert.rejects(Template.build(refused, name), words)
  }
})

test('code runs on kernels', async () => {
  const sandbox = await Interpreter.create()
  const lines = []
  const run = await sandbox.runCode('import matplotlib.pyplot as plt; print("drawing"); plt.pie([1, 3], labels=["a", "b"]); plt.show()', {
    onStdout: ({ line }) => void lines.push(line),
  })
  assert.deepEqual([lines, run.results[0].chart.elements.map(({ angle }) => angle)], [['drawing\n'], [90, 270]])
  const context = await sandbox.createCodeContext({ language: 'javascript' })
  assert.equal((await sandbox.runCode('let x = 6 * 7; x', { context })).text, '42')
  await sandbox.restartCodeContext(context)
  assert.equal((await sandbox.runCode('x', { context })).error.name, 'ReferenceError')
  await sandbox.removeCodeContext(context)
  assert.deepEqual((await sandbox.listCodeContexts()).map(({ language }) => language), ['python'])
})

test('every public method was called, and is in the manual', () => {
  assert.deepEqual(uncalled(), [])
  assert.deepEqual(undocumented(process.env.MANUAL), [])
})
