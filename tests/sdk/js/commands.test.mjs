// `sandbox.commands`, `sandbox.pty` and `sandbox.git`.

import assert from 'node:assert/strict'
import { test } from 'node:test'
import { e2b, eventually, newest } from './support.mjs'

const { Sandbox } = e2b
const bytes = (text) => new TextEncoder().encode(text)

test('a command has its user, directory, variables and streamed output', async () => {
  const { commands } = await Sandbox.create({ envs: { A: 'a' } })
  const seen = []
  const done = await commands.run('echo $USER $PWD $A $B; echo err >&2', {
    user: 'root',
    cwd: '/tmp',
    envs: { B: 'b' },
    onStdout: (text) => seen.push(text),
  })
  assert.deepEqual([done.stdout, done.stderr, done.exitCode], ['root /tmp a b\n', 'err\n', 0])
  assert.deepEqual(seen, [done.stdout])
})

test('output is exact wherever a chunk ends', async () => {
  const { commands } = await Sandbox.create()
  const slowly = String.raw`for b in f0 9f 98 80 c3 a9; do printf \\x$b; sleep .02; done`
  assert.equal((await commands.run(slowly)).stdout, '😀é')
  const { stdout } = await commands.run("yes '€😀' | head -n 300000")
  assert.ok(stdout === '€😀\n'.repeat(300000))
})

test('each failure has its class', async () => {
  const { commands } = await Sandbox.create()
  await assert.rejects(commands.run('nonesuch'), { name: 'CommandExitError', exitCode: 127 })
  await assert.rejects(commands.run('true', { user: 'zed' }), e2b.AuthenticationError)
  await assert.rejects(commands.run('true', { cwd: '/nowhere' }), e2b.InvalidArgumentError)
  await assert.rejects(commands.connect(99999), e2b.NotFoundError)
  await assert.rejects(commands.run('sleep 1000', { timeoutMs: 300 }), e2b.TimeoutError)
  await eventually(async () => (await commands.list()).length === 0)
})

test('a background command is listed, left, joined again, fed and killed', async () => {
  const { commands } = await Sandbox.create()
  const first = await commands.run('cat', { background: true, stdin: true })
  await first.disconnect()
  const listed = (await commands.list()).map(({ pid, args }) => [pid, args.at(-1)])
  assert.deepEqual(listed, [[first.pid, 'cat']])
  const second = await commands.connect(first.pid)
  await commands.sendStdin(first.pid, 'é\n')
  await eventually(() => second.stdout === 'é\n')
  assert.equal(await second.kill(), true)
  await assert.rejects(second.wait(), e2b.CommandExitError)
  assert.equal(await commands.kill(first.pid), false)
})

test('input is streamed and closed', newest, async () => {
  const { commands } = await Sandbox.create()
  const handle = await commands.run('cat', { background: true, stdin: true })
  const input = commands.streamInput(handle.pid)
  await input.send('one ')
  await eventually(() => handle.stdout === 'one ')
  await input.send(bytes('two'))
  await input.close()
  await commands.closeStdin(handle.pid)
  assert.equal((await handle.wait()).stdout, 'one two')
})

test('a command whose sandbox is killed says so', async () => {
  const sandbox = await Sandbox.create()
  const handle = await sandbox.commands.run('sleep 1000', { background: true })
  await sandbox.kill()
  await assert.rejects(handle.wait(), e2b.TimeoutError)
})

test('a terminal is typed into, resized, joined again and killed', async () => {
  const { pty } = await Sandbox.create()
  let shown = ''
  const onData = (data) => (shown += Buffer.from(data))
  const first = await pty.create({ cols: 100, rows: 30, cwd: '/tmp', envs: { A: 'a' }, onData })
  await pty.sendInput(first.pid, bytes('echo $PWD $A $(stty size)\n'))
  await eventually(() => shown.includes('/tmp a 30 100'))
  await first.disconnect()
  await pty.connect(first.pid, { onData })
  await pty.resize(first.pid, { cols: 50, rows: 7 })
  await pty.sendInput(first.pid, bytes('stty size\n'))
  await eventually(() => shown.includes('7 50'))
  assert.equal(await pty.kill(first.pid), true)
})

test('git commits, branches, pushes and clones', newest, async () => {
  const { git, files } = await Sandbox.create()
  await git.configureUser('Test', 'test@site.test')
  await git.init('origin.git', { bare: true, initialBranch: 'main' })
  await git.init('work', { initialBranch: 'main' })
  await files.write('work/file', 'one')
  assert.equal((await git.status('work')).untrackedCount, 1)
  await git.add('work')
  await git.commit('work', "It's first")
  await git.remoteAdd('work', 'origin', '/home/user/origin.git')
  await assert.rejects(git.pull('work'), e2b.GitUpstreamError)
  await git.push('work', { remote: 'origin', branch: 'main' })
  await git.clone('/home/user/origin.git', { path: 'copy' })
  await git.createBranch('copy', 'topic')
  assert.deepEqual((await git.branches('copy')).branches, ['main', 'topic'])
  assert.equal(await files.read('copy/file'), 'one')
})
