# The image of nodes and routers. From the top of the repository:
#
#   docker build -f deploy/Dockerfile -t registry.example.com/gabion/image .

FROM rust:1.95-bookworm AS build
WORKDIR /source
COPY Cargo.toml Cargo.lock ./
COPY crates crates
RUN cargo build --locked --release -p gabion -p gabion-router \
 && mkdir /out && cp target/release/gabion target/release/gabion-router /out

FROM debian:bookworm-slim
# The template `base` is this image's /usr, so add here what every sandbox should have.
ARG PACKAGES="curl git python3 python3-pip python3-venv"
RUN apt-get update \
 && apt-get install --yes --no-install-recommends ca-certificates libcap2-bin tini uidmap $PACKAGES \
 && rm -rf /var/lib/apt/lists/*
COPY deploy/furnish-image /tmp/
RUN sh /tmp/furnish-image / && rm /tmp/furnish-image
COPY --from=build /out/ /usr/local/bin/
USER 1001:1001
