# A short schedule and a small model, for the generated pictures or a small set of your own.
workers: 2
arch: resnet8
data:
  - {epoch: 0, size: 32, batch: 32}
rates:
  - {epochs: [0, 1], rate: [0.02, 0.2]}
  - {epochs: [1, 6], rate: [0.2, 0.002]}
