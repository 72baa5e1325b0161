# `src/workstation/template.rs` adds the programs of this directory at the end.
ARG BASE

FROM $BASE AS system
USER root
ARG DEBIAN_FRONTEND=noninteractive
RUN command -v apt-get > /dev/null || { echo 'the base has to be Debian 12 or later'; exit 1; }
RUN apt-get update -qq && apt-get install -qq --no-install-recommends \
      ca-certificates curl git less procps python3 python3-venv sudo \
      fonts-dejavu-core fonts-liberation fonts-noto-color-emoji \
    && apt-get clean

# The editor needs Node 24, which Debian does not have. Its npm is only for fetching that.
FROM system AS node
ARG DEBIAN_FRONTEND=noninteractive
WORKDIR /node
RUN <<'END'
set -eu
case $(/usr/local/bin/node --version 2> /dev/null) in v24.*) exit ;; esac
apt-get install -qq --no-install-recommends npm
cd "$(mktemp -d)"
npm pack --loglevel=error "node-linux-$(node -p process.arch)@24.24.0" npm@11.21.3
mkdir -p /node/lib/node_modules/npm
tar -xf node-linux-*.tgz -C /node --no-same-owner --strip-components=1 package/bin package/include
tar -xf npm-*.tgz -C /node/lib/node_modules/npm --no-same-owner --strip-components=1
for name in npm npx; do ln -s "../lib/node_modules/npm/bin/$name-cli.js" "/node/bin/$name"; done
END

FROM system AS common
COPY --from=node /node /usr/local

FROM common AS editor
ARG DEBIAN_FRONTEND=noninteractive
RUN apt-get install -qq --no-install-recommends g++ make
WORKDIR /opt/code-server
# No install script runs but those that are named. They compile against this Node's own headers, and fetch none.
RUN <<'END'
set -eu
export npm_config_nodedir=/usr/local npm_config_update_notifier=false npm_config_loglevel=error JOBS=max
tar -xf "/tmp/$(npm pack --silent --pack-destination /tmp code-server@4.139.1)" --no-same-owner --strip-components=1
for part in . lib/vscode lib/vscode/extensions; do
  (cd $part && npm install --omit=dev --ignore-scripts --no-audit --no-fund)
done
cd lib/vscode
npm rebuild node-pty @parcel/watcher @vscode/spdlog @vscode/native-watchdog @vscode/fs-copyfile
# It would look for updates whatever the settings say.
rm -r extensions/copilot node_modules/@github/copilot-sdk-linux-*
END

FROM common
ARG DEBIAN_FRONTEND=noninteractive
COPY --from=editor /opt/code-server /opt/code-server
RUN { getent passwd 1000 > /dev/null || useradd --uid 1000 --create-home --shell /bin/bash user; } \
    && echo '#1000 ALL=(ALL:ALL) NOPASSWD: ALL' > /etc/sudoers.d/workstation \
    && echo 'PATH=/opt/venv/bin:$PATH' > /etc/profile.d/workstation.sh \
    && install -d -o 1000 -g "$(id -g 1000)" /opt/venv
USER 1000
ENV PATH=/opt/venv/bin:$PATH LANG=C.UTF-8 SHELL=/bin/bash
RUN python3 -m venv /opt/venv \
    && pip install --quiet --no-cache-dir --disable-pip-version-check jupyterlab==4.7.0
USER root
# A browser ages fast, so this step is remembered only for a day.
ARG DAY
RUN apt-get update -qq && apt-get install -qq --no-install-recommends chromium && apt-get clean
RUN mkdir -p /etc/chromium/policies/managed \
    && ln -s /dev/shm/workstation/chromium.json /etc/chromium/policies/managed/workstation.json \
    && ln -s /opt/gabion/workstation/browser.mjs /usr/local/bin/gabion-browser
USER 1000
