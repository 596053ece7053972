# shellcheck shell=bash
# Fetches Kubernetes' own programs. Source it after common.sh.

install_kubernetes() {
  local prefix=$PWD/target/kubernetes
  [[ -x $prefix/bin/kube-apiserver && -x $prefix/bin/kubelet ]] && return
  have micromamba || die "this needs Kubernetes 1.34, which apt lacks: install micromamba, which fetches it"
  say "installing Kubernetes and etcd into target/kubernetes"
  micromamba create --yes --quiet --root-prefix "$PWD/target/micromamba" --prefix "$prefix" \
    --channel conda-forge etcd kubernetes-{client,node,server}=1.34 </dev/null >&2
}
