// Runs in each new JavaScript kernel.
{
  const { Console } = await import('node:console')
  const { createRequire } = await import('node:module')
  const { Writable } = await import('node:stream')

  // Code that was written for Node expects this.
  globalThis.require = createRequire(`${Deno.cwd()}/`)

  // The kernel drops what is written to its streams, and can report its console's output after
  // the cell has ended. So both go to the pipes that the server reads.
  const [stdout, stderr] = ['stdout', 'stderr'].map((name) => {
    const pipe = Deno.openSync(`/dev/${name}`, { write: true })
    const writeAll = (bytes) => {
      for (let done = 0; done < bytes.length; ) done += pipe.writeSync(bytes.subarray(done))
      return bytes.length
    }
    Deno[name].writeSync = writeAll
    Deno[name].write = async (bytes) => writeAll(bytes)
    const write = (bytes, _encoding, done) => {
      writeAll(bytes)
      done()
    }
    const stream = new Writable({ write })
    process[name].write = stream.write.bind(stream)
    return stream
  })
  Object.assign(console, new Console(stdout, stderr))
}
