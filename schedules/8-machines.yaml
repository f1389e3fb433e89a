# ResNet-50 on ImageNet in 35 epochs, for 8 machines with 8 GPUs each.
# The numbers are imagenet18's: https://github.com/cybertronai/imagenet18 (branch dev, 218ef7e).
workers: 64
data:
  - {epoch: 0, size: 128, batch: 128, folder: -sz/160}
  - {epoch: 6, batch: 256}
  - {epoch: 14, size: 224, batch: 128, folder: -sz/352, min_scale: 0.087}
  - {epoch: 17, batch: 224}
  - {epoch: 29, size: 288, batch: 128, min_scale: 0.5, rect_val: yes}
rates:
  - {epochs: [0, 6], rate: [1.88, 3.76]}
  - {epochs: [6, 11], rate: 3.76}
  - {epochs: [11, 14], rate: [3.76, 1.88]}
  - {epochs: [14, 17], rate: 1.88}
  - {epochs: [17, 23], rate: [1.88, 0.329]}
  - {epochs: [23, 29], rate: [0.329, 0.0329]}
  - {epochs: [29, 35], rate: [0.0188, 0.00188]}
