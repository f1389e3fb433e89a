# A short schedule and a small model, for the generated pictures or a small set of your own.
workers: 2
arch: resnet8
data:
  # Mild crops and no mirroring, so that it also suits digits and letters.
  - {epoch: 0, size: 24, batch: 32, min_scale: 0.6, flip: false}
  - {epoch: 4, size: 32, batch: 32, min_scale: 0.7, flip: false}
rates:
  - {epochs: [0, 1], rate: [0.02, 0.2]}
  - {epochs: [1, 8], rate: [0.2, 0.002]}
