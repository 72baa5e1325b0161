// As relay.py, with the official TypeScript client. Its first argument is the major version.

import { createInterface } from 'node:readline'

const [version, server] = [process.argv[2], JSON.parse(process.argv[3])]
const modules = {
  1: ['sdk/client/index.js', 'sdk/client/stdio.js', 'sdk/client/streamableHttp.js'],
  2: ['client', 'client/stdio'],
}[version]
const loaded = await Promise.all(modules.map((name) => import(`@modelcontextprotocol/${name}`)))
const { Client, StdioClientTransport, StreamableHTTPClientTransport } = Object.assign({}, ...loaded)

const client = new Client({ name: 'test', version: '1' })
await client.connect(
  server.url
    ? new StreamableHTTPClientTransport(new URL(server.url), { requestInit: { headers: server.headers } })
    : new StdioClientTransport({ command: server.command[0], args: server.command.slice(1), env: process.env }),
)
console.log(JSON.stringify((await client.listTools()).tools.map((tool) => tool.name)))

for await (const line of createInterface({ input: process.stdin })) {
  const [[name, given], progress] = [JSON.parse(line), []]
  const options = { onprogress: (note) => progress.push(note.progress) }
  const result = await client
    .callTool({ name, arguments: given }, ...(version === '1' ? [undefined, options] : [options]))
    .catch((error) => ({ refused: error.message }))
  console.log(JSON.stringify({ ...result, progress }))
}
await client.close()
