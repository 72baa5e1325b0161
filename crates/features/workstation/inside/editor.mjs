// VS Code as a service. Its socket is a file, which no page can reach but through the door.

import fs from 'node:fs'
import os from 'node:os'

import { statePath } from './state.mjs'

const path = statePath('editor.sock')
const FIRST_SETTINGS = {
  'chat.disableAIFeatures': true,
  'extensions.autoCheckUpdates': false,
  'extensions.autoUpdate': false,
  'json.schemaDownload.enable': false,
  'npm.fetchOnlinePackageInfo': false,
  'telemetry.telemetryLevel': 'off',
  // Its text is then in the page, where `gabion-browser` can read it.
  'terminal.integrated.gpuAcceleration': 'off',
  'typescript.disableAutomaticTypeAcquisition': true,
  'workbench.secondarySideBar.defaultVisibility': 'hidden',
  'workbench.startupEditor': 'none',
}
// A forwarded port would share its origin, and so the token, with whatever scripts its pages load.
const DISABLED = ['telemetry', 'update-check', 'workspace-trust', 'proxy']

export const editor = {
  name: 'editor',
  address: { path },
  prepare() {
    const data = `${os.homedir()}/.local/share/code-server`
    if (!fs.existsSync(`${data}/User/settings.json`)) {
      fs.mkdirSync(`${data}/User`, { recursive: true })
      fs.writeFileSync(`${data}/User/settings.json`, JSON.stringify(FIRST_SETTINGS, null, 2))
    }
    const options = ['--auth=none', `--socket=${path}`, `--user-data-dir=${data}`]
    return [
      process.execPath,
      '/opt/code-server',
      ...options,
      ...DISABLED.map((what) => `--disable-${what}`),
      process.cwd(),
    ]
  },
}
