"""Says what a picture shows, with ResNet-50 as PyTorch exports it: `classify_image.py cat.jpg`.

The model (Apache 2.0, by Microsoft) is a 100 MB download from Hugging Face. With no picture given,
it looks at a drawing of a flag.
"""

import sys

import numpy as np
import torch
from PIL import Image, ImageOps
from transformers import AutoModelForImageClassification

import qcc

MEAN, DEVIATION = np.float32([0.485, 0.456, 0.406]), np.float32([0.229, 0.224, 0.225])


def drawing():
    picture = Image.new("RGB", (224, 224), "skyblue")
    picture.paste("gray", (60, 20, 65, 224))
    for number, colour in enumerate(["blue", "white", "red"]):
        picture.paste(colour, (65 + 35 * number, 25, 100 + 35 * number, 90))
    return picture


picture = Image.open(sys.argv[1]).convert("RGB") if sys.argv[1:] else drawing()
pixels = np.asarray(ImageOps.fit(picture, (224, 224)), np.float32) / 255
pixels = np.ascontiguousarray(((pixels - MEAN) / DEVIATION).transpose(2, 0, 1)[None])

model = AutoModelForImageClassification.from_pretrained("microsoft/resnet-50").eval()
program = qcc.compile(torch.onnx.export(model, (torch.from_numpy(pixels),), verbose=False))
for chance, number in zip(*qcc.top_k(qcc.softmax(program(pixels)[0]), 3), strict=True):
    print(f"{chance:6.1%}  {model.config.id2label[number]}")
