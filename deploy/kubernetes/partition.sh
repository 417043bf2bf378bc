#!/bin/sh
# partition.sh NODE NUMBER CONFIG [GPU]: cuts a node by a config, and makes it the layout's node NUMBER.
# The MIG manager stops only the operator's pods. So this drains the node, or stops the servers on that GPU.
set -eu
node=${1:?name a node} number=$2 config=$3 gpu=${4-}
here="--field-selector=spec.nodeName=$node"
present=$(kubectl get node "$node" -o jsonpath='{.metadata.labels.nvidia\.com/mig\.config}')
if [ "$present" != "$config" ]; then
  if [ -z "$gpu" ]; then
    kubectl drain "$node" --ignore-daemonsets --delete-emptydir-data
  else
    kubectl cordon "$node"
    manager=$(kubectl -n gpu-operator get pod "$here" --selector app=nvidia-mig-manager -o name)
    uuid=$(kubectl -n gpu-operator exec "$manager" -- \
      nvidia-smi -i "$gpu" --query-gpu=uuid --format=csv,noheader)
    servers=$(kubectl -n migload get pod "$here" --selector app.kubernetes.io/component=server -o name)
    leaving=
    for pod in $servers; do
      # A pod that cannot say may be on it too.
      case $(kubectl -n migload exec "$pod" -- nvidia-smi -L || echo "$uuid") in
        *"$uuid"*) leaving="$leaving $pod" ;;
      esac
    done
    [ -z "$leaving" ] || kubectl -n migload delete $leaving
  fi
  kubectl label node "$node" --overwrite nvidia.com/mig.config="$config" nvidia.com/mig.config.state=pending
fi
kubectl wait node "$node" --timeout=20m \
  --for=jsonpath='{.metadata.labels.nvidia\.com/mig\.config\.state}'=success
kubectl label node "$node" --overwrite migload/fleet=migload migload/node="$number"
kubectl uncordon "$node"
