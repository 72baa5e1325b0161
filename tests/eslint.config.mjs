import js from '@eslint/js'
import globals from 'globals'

export default [
  js.configs.recommended,
  { ignores: ['crates/frontends/console/page/*'], languageOptions: { globals: globals.node } },
  { files: ['crates/frontends/console/page/*.js', 'tests/console/*.js'], languageOptions: { globals: globals.browser } },
  { files: ['crates/features/workstation/inside/page.js'], languageOptions: { sourceType: 'script', globals: globals.browser } },
]
