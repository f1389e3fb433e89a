# ResNet-50 on ImageNet in 30 epochs, for 2 machines with 8 GPUs each.
# The numbers are imagenet18's: https://github.com/cybertronai/imagenet18 (branch dev, 218ef7e).
workers: 16
data:
  - {epoch: 0, size: 128, batch: 256, folder: -sz/160}
  - {epoch: 6, batch: 512}
  - {epoch: 13, size: 224, batch: 224, folder: -sz/352, min_scale: 0.087}
  - {epoch: 28, size: 288, batch: 128, min_scale: 0.5, rect_val: yes}
rates:
  - {epochs: [0, 6], rate: [1.5, 3.0]}
  - {epochs: [6, 11], rate: 3.0}
  - {epochs: [11, 13], rate: [3.0, 1.5]}
  - {epochs: [13, 16], rate: 1.3125}
  - {epochs: [16, 23], rate: [1.3125, 0.13125]}
  - {epochs: [23, 28], rate: [0.13125, 0.013125]}
  - {epochs: [28, 30], rate: [0.0075, 0.00075]}
