// The settings with which Vitest has Vite serve a project's tests, and Playwright run them in the system's Chromium.
import { execSync } from 'node:child_process'

const executablePath = execSync('command -v chromium', { encoding: 'utf8' }).trim()

export default {
  test: {
    browser: {
      enabled: true,
      headless: true,
      provider: 'playwright',
      screenshotFailures: false,
      instances: [{ browser: 'chromium', launch: { executablePath } }],
    },
  },
}
