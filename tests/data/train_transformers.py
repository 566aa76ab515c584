import accelerate
import faulty
import torch
import transformers


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weights = torch.nn.Parameter(torch.zeros(faulty.WIDTH, 1))

    def forward(self, points, labels):
        return {"loss": ((points @ self.weights - labels) ** 2).mean()}


settings = transformers.TrainingArguments("/tmp/trainer", num_train_epochs=1, save_strategy="no", disable_tqdm=True)
rows = [{"points": x, "labels": y} for batch in faulty.batches(0, 1) for x, y in zip(*batch, strict=True)]
trainer = transformers.Trainer(Model(), settings, train_dataset=rows)
trainer.train()
sums = trainer.accelerator.gather(trainer.model.weights.sum()[None])
size = accelerate.PartialState().num_processes
print(f"size={size} right={len(set(sums.tolist())) == 1 and trainer.state.global_step == len(rows) / 8 / size}")
trainer.accelerator.end_training()  # Gloo's threads can abort a Python that ends with the process group open
