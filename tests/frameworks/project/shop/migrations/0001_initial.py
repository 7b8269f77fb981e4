from django.db import migrations, models


class Migration(migrations.Migration):
    operations = (
        migrations.CreateModel(
            "Order",
            [
                ("name", models.TextField(primary_key=True)),
                ("state", models.TextField(default="new")),
            ],
        ),
    )
