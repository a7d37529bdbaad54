train: {task: audio, ratio: 1.5}
