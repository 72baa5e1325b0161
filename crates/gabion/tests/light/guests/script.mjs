import fs from 'node:fs'
import { readFile } from 'node:fs/promises'
import { sorted } from './sort.cjs'

const hidden = await readFile('.env', 'utf8').catch((error) => error.code)
fs.writeFileSync('result', `${sorted(await readFile('data/words', 'utf8'))} ${hidden}`)
console.log(process.argv[2], process.env.NAME, fs.readFileSync(0, 'utf8'))
