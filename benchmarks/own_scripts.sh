#!/usr/bin/env bash
# Tune two unchanged scripts on one GPU, run them with the answer, and measure their rivals.
#   benchmarks/own_scripts.sh OUT trainer|rivals|images|image_rival [overrides for tune]
set -uo pipefail
out=$1
scripts=$(dirname "$0")/scripts
llama=(python3 "$scripts/llama_trainer.py")
sweep=(python3 -m sweep)

case $2 in
  trainer)
    "${sweep[@]}" tune memory_cap=40GiB out="$out/trainer" "${@:3}" -- "${llama[@]}"
    "${sweep[@]}" train "$out/trainer/best.yaml" out="$out/trainer-real"
    ;;
  rivals)
    "${sweep[@]}" model=llama-1b global_batch_size=16 memory_cap=40GiB batch_size=8 \
      compile=blocks-lean fused_loss=true allocator=expandable measure.seconds=3 out="$out/loop"
    "${llama[@]}" --steps 25 --cap-gib 40 --export "$out/loop/export/training_arguments.py"
    "${llama[@]}" --steps 20 --cap-gib 40 --liger --batch-size 4
    ;;
  images)
    "${sweep[@]}" tune memory_cap=24GiB global_batch_size=1024 tune.start.batch_size=256 \
      out="$out/images" "${@:3}" -- python3 "$scripts/resnet_loop.py" \
      --batch-size '{batch_size}' --accumulation '{accumulation}'
    "${sweep[@]}" train "$out/images/best.yaml" out="$out/images-real"
    ;;
  image_rival)
    "${sweep[@]}" model=timm model.name=resnet50 global_batch_size=1024 batch_size=256 \
      memory_cap=24GiB compile=true channels_last=true cudnn_benchmark=true out="$out/image-loop"
    ;;
esac
