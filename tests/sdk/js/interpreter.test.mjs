// `@e2b/code-interpreter`, on the template that `templates/code-interpreter-v1/build` has made.

import assert from 'node:assert/strict'
import { test } from 'node:test'
import { load } from './support.mjs'

const { Sandbox } = load('@e2b/code-interpreter')

test('code runs with state, streams, errors, rich results and contexts', async () => {
  const sandbox = await Sandbox.create({ envs: { A: 'a' } })
  const lines = []
  const onStdout = ({ line }) => lines.push(line)
  const code = 'import os; x = 41; print(os.environ["A"] + os.environ["B"])'
  await sandbox.runCode(code, { envs: { B: 'é' }, onStdout })
  assert.equal(lines.join(''), 'aé\n')
  assert.equal((await sandbox.runCode('x + 1')).text, '42')
  const { error } = await sandbox.runCode('1 / 0')
  assert.equal(error.name, 'ZeroDivisionError')
  assert.match(error.traceback, /1 \/ 0/)

  const table = await sandbox.runCode('import pandas; pandas.DataFrame({"n": [1.5, None]})')
  assert.deepEqual(table.results[0].data, { n: [1.5, null] })
  const plot = await sandbox.runCode('import matplotlib.pyplot as p; p.plot([3, 4]); p.show()')
  assert.deepEqual(plot.results[0].chart.elements[0].points, [[0, 3], [1, 4]])
  assert.ok(plot.results[0].png.startsWith('iVBOR'))

  assert.deepEqual((await sandbox.runCode('echo $A', { language: 'bash' })).logs.stdout, ['a\n'])
  const context = await sandbox.createCodeContext({ language: 'javascript', cwd: '/tmp' })
  assert.equal((await sandbox.runCode('const y = process.cwd(); y', { context })).text, '/tmp')
  await sandbox.restartCodeContext(context)
  assert.equal((await sandbox.runCode('y', { context })).error.name, 'ReferenceError')
  await sandbox.removeCodeContext(context)
  assert.ok(!(await sandbox.listCodeContexts()).some(({ id }) => id === context.id))

  const sleeping = sandbox.runCode('import time; time.sleep(1000)', { timeoutMs: 500 })
  await assert.rejects(sleeping, { name: 'TimeoutError' })
  assert.equal((await sandbox.runCode('x')).text, '41')
})
