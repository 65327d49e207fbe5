from data import DigitScenes
from lightning.pytorch.cli import LightningCLI
from model import Segmenter

if __name__ == "__main__":
    # That support calls a method that jsonargparse 5 no longer has.
    LightningCLI(Segmenter, DigitScenes, load_from_checkpoint_support=False)
