// Chromium as a service.

import os from 'node:os'

import { writeState } from './state.mjs'
import { addedAuthorities } from './trust.mjs'

const address = { host: '127.0.0.1', port: 9222 }
/** For the services that no switch turns off. Chromium refuses this port itself, before it connects. */
const NOWHERE = 'http://127.0.0.1:9/'
const REDIRECTED = ['gaia-url', 'google-url', 'gcm-checkin-url', 'gcm-registration-url', 'gcm-mcs-endpoint']
const DISABLED_FEATURES = [
  'AimEnabled',
  'AutofillServerCommunication',
  'BackForwardCache',
  'MediaRouter',
  'NetworkTimeServiceQuerying',
  'OptimizationHints',
  'PreconnectToSearch',
  'Translate',
]
const SWITCHES = [
  '--headless',
  // Its own sandbox needs namespaces, which Gabion's walls forbid.
  '--no-sandbox',
  '--disable-background-networking',
  '--disable-component-update',
  '--disable-default-apps',
  '--disable-domain-reliability',
  '--disable-gpu',
  '--disable-quic',
  '--disable-sync',
  '--no-default-browser-check',
  '--no-first-run',
  '--no-pings',
  '--password-store=basic',
  '--log-level=3',
  '--screen-info={1280x900}',
  '--window-size=1280,900',
  `--remote-debugging-port=${address.port}`,
  `--disable-features=${DISABLED_FEATURES}`,
  `--component-updater=url-source=${NOWHERE}`,
  ...REDIRECTED.map((name) => `--${name}=${NOWHERE}`),
]
const POLICY = {
  AlternateErrorPagesEnabled: false,
  BrowserSignin: 0,
  DefaultSearchProviderEnabled: false,
  DnsOverHttpsMode: 'off',
  // It would ask for a name twice, and look for a route to IPv6.
  BuiltInDnsClientEnabled: false,
  HttpsUpgradesEnabled: false,
  NetworkPredictionOptions: 2,
  PasswordManagerEnabled: false,
  SafeBrowsingProtectionLevel: 0,
  SpellcheckEnabled: false,
}
/** A profile's own lock outlives a stop, and names a host that a fork is not. `flock` does its job. */
const UNLOCK_AND_RUN = 'rm -f "$0"/Singleton*; exec /usr/lib/chromium/chromium --user-data-dir="$0" "$@"'

export const chromium = {
  name: 'chromium',
  address,
  prepare() {
    // The image links to this file from Chromium's directory of policies.
    writeState('chromium.json', JSON.stringify({ ...POLICY, CACertificates: addedAuthorities() }))
    return ['sh', '-c', UNLOCK_AND_RUN, `${os.homedir()}/.config/workstation-chromium`, ...SWITCHES, 'about:blank']
  },
}

/** One of the DevTools protocol's HTTP calls. */
export async function askChromium(path, method = 'GET') {
  const signal = AbortSignal.timeout(30_000)
  const response = await fetch(`http://${address.host}:${address.port}${path}`, { method, signal })
  const text = await response.text()
  if (!response.ok) throw new Error(`Chromium answered ${path} with ${response.status}: ${text}`)
  return text
}
