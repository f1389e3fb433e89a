# ResNet-50 on ImageNet in 35 epochs, for 1 machine with 8 GPUs.
# The numbers are imagenet18's: https://github.com/cybertronai/imagenet18 (branch dev, 218ef7e).
workers: 8
data:
  - {epoch: 0, size: 128, batch: 512, folder: -sz/160}
  - {epoch: 14, size: 224, batch: 224}
  - {epoch: 32, size: 288, batch: 128, min_scale: 0.5, rect_val: yes}
rates:
  - {epochs: [0, 5], rate: [1.0, 2.0]}
  - {epochs: [5, 14], rate: 1.0}
  - {epochs: [14, 16], rate: 0.4375}
  - {epochs: [16, 27], rate: 0.04375}
  - {epochs: [27, 32], rate: 0.004375}
  - {epochs: [32, 33], rate: 0.0025}
  - {epochs: [33, 35], rate: 0.00025}
