// Chromium reads neither the system's CA bundle nor the variables that name one.

import fs from 'node:fs'

const PUBLIC = '/usr/share/ca-certificates/mozilla'

function certificatesIn(path) {
  const text = path && fs.existsSync(path) ? fs.readFileSync(path, 'latin1') : ''
  return [...text.matchAll(/-BEGIN CERTIFICATE-+([^-]+)-/g)].map(([, body]) => body.replace(/\s/g, ''))
}

/** The sandbox's own CA and the user's, in base64. Which public ones to trust is left to Chromium. */
export function addedAuthorities() {
  const known = new Set(fs.readdirSync(PUBLIC).flatMap((name) => certificatesIn(`${PUBLIC}/${name}`)))
  const bundles = ['/etc/gabion/ca.crt', '/etc/ssl/certs/ca-certificates.crt', process.env.SSL_CERT_FILE]
  return [...new Set(bundles.flatMap(certificatesIn)).difference(known)]
}
