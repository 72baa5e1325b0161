// JupyterLab as a service. Its socket is a file, which no page can reach but through the door.

import { statePath, token, writeState } from './state.mjs'

const path = statePath('jupyter.sock')

export const jupyter = {
  name: 'jupyter',
  address: { path },
  prepare() {
    const settings = {
      ServerApp: {
        sock: path,
        base_url: `/${token()}/jupyter/`,
        allow_root: true,
        open_browser: false,
        log_level: 'ERROR',
      },
      IdentityProvider: { token: '' },
      LabApp: {
        news_url: null,
        check_for_updates_class: 'jupyterlab.NeverCheckForUpdate',
        extension_manager: 'readonly',
      },
    }
    // Arguments are in the audit log, so the token goes in a file.
    const file = writeState('jupyter.json', JSON.stringify(settings))
    return ['env', `JUPYTER_RUNTIME_DIR=${statePath('jupyter')}`, '/opt/venv/bin/jupyter-lab', `--config=${file}`]
  },
}
