# ResNet-50 on ImageNet in 50 epochs, for 16 machines with 8 GPUs each.
# The numbers are imagenet18's: https://github.com/cybertronai/imagenet18 (branch dev, 218ef7e).
workers: 128
data:
  - {epoch: 0, size: 128, batch: 64, folder: -sz/160}
  - {epoch: 6, batch: 128}
  - {epoch: 16, size: 224, batch: 64}
  - {epoch: 19, batch: 192}
  - {epoch: 37, size: 288, batch: 128, min_scale: 0.5, rect_val: yes}
rates:
  - {epochs: [0, 6], rate: [1.88, 3.76]}
  - {epochs: [6, 16], rate: 3.76}
  - {epochs: [16, 19], rate: 1.88}
  - {epochs: [19, 31], rate: 0.564}
  - {epochs: [31, 37], rate: 0.0564}
  - {epochs: [37, 38], rate: 0.0376}
  - {epochs: [38, 50], rate: 0.00376}
