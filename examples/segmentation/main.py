from data import DigitScenes
from lightning.pytorch.cli import LightningCLI
from model import Segmenter

if __name__ == "__main__":
    LightningCLI(Segmenter, DigitScenes)
