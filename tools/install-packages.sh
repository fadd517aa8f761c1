#!/usr/bin/env bash
# Installs the Debian or Ubuntu packages that one purpose needs: only the missing ones, named first.
set -euo pipefail

build=(ccache cmake g++ libboost-dev libcereal-dev libcli11-dev libfmt-dev libgloo-dev libhdf5-dev libhwy-dev
  libprotozero-dev libre2-dev libssl-dev libutfcpp-dev libxxhash-dev libyaml-cpp-dev libzip-dev
  ninja-build nlohmann-json3-dev pkgconf python3 python3-dev python3-venv zlib1g-dev)
recipes=(libexif-dev libpugixml-dev libsndfile1-dev libsoxr-dev libstb-dev libturbojpeg0-dev)
test=("${build[@]}" "${recipes[@]}" dataset-fashion-mnist iproute2 libgmock-dev libgtest-dev librapidcheck-dev
  mpich nftables openmpi-bin patch time)
# Ubuntu has Chromium only as a snap. The test of the report page skips without it.
if grep -qs '^ID=debian' /etc/os-release; then test+=(chromium-headless-shell); fi

case "${1:-}" in
  programs) wanted=("${build[@]}") ;;
  build | wheel) wanted=("${build[@]}" "${recipes[@]}") ;;
  demo) wanted=(dataset-fashion-mnist) ;;
  test | bench) wanted=("${test[@]}") ;;
  fuzz) wanted=(clang-22 libclang-rt-22-dev libomp-22-dev) ;;
  slurm) wanted=(slurm-client slurmctld slurmd) ;;
  lint) wanted=("${test[@]}" "${CLANG_FORMAT:-clang-format-22}" "${CLANG_TIDY:-clang-tidy-22}") ;;
  *)
    echo "usage: $0 programs|build|wheel|demo|test|slurm|fuzz|lint|bench [--list]" >&2
    exit 2
    ;;
esac

if [ "${2:-}" = --list ]; then
  echo "${wanted[*]}"
  exit 0
fi

if ! command -v apt-get >/dev/null; then
  echo "This is not Debian or Ubuntu. Going on as if it had the equals of: ${wanted[*]}" >&2
  exit 0
fi

missing=()
for package in "${wanted[@]}"; do
  if [ "$(dpkg-query -W -f '${db:Status-Status}' "$package" 2>/dev/null)" != installed ]; then
    missing+=("$package")
  fi
done
[ ${#missing[@]} -gt 0 ] || exit 0

echo "Installing system packages: ${missing[*]}"
as_root=()
if [ "$(id -u)" -ne 0 ]; then
  if ! command -v sudo >/dev/null; then
    echo "error: that needs root, and there is no sudo" >&2
    echo "hint: as root, run: apt-get install ${missing[*]}" >&2
    exit 2
  fi
  as_root=(sudo)
fi
"${as_root[@]}" apt-get update -qq
"${as_root[@]}" env DEBIAN_FRONTEND=noninteractive \
  apt-get install -y -qq --no-install-recommends "${missing[@]}"
